"""A run shows the warnings that plain training of a module would show, and no others."""

import warnings

import pytest
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

from fedminimax import Config, InputError, load, train
from fedminimax.models.false_warnings import without_gradients
from tests.models.test_every_weight_trains import DESCENT, Net, X
from tests.support import build


def checkpointed():
    return Net(lambda self, x: checkpoint(nn.Tanh(), self.first(x), use_reentrant=True))


def normalised():
    return nn.Sequential(weight_norm(nn.Linear(4, 4)), nn.Tanh(), nn.Linear(4, 2))


@pytest.mark.parametrize("module", [checkpointed, normalised])
def test_a_sound_module_trains_and_predicts_without_pytorchs_warnings(module):
    with warnings.catch_warnings(record=True, action="always") as shown:
        result = train(Config(model=module(), **DESCENT))
        load(result.folder, model=module()).predict(X)
    assert [str(each.message) for each in shown if "falls short" not in str(each.message)] == []


def test_a_checkpoint_that_cuts_the_gradient_off_is_still_warned_of():
    module = Net(lambda self, x: checkpoint(self.first, x, use_reentrant=True))
    with pytest.warns(UserWarning, match="None of the inputs"), pytest.raises(InputError, match="re-entrant"):
        build(model=module, **DESCENT)


def test_a_modules_own_warning_is_shown_once_however_many_passes_there_are():
    with warnings.catch_warnings(record=True, action="default") as shown:
        filters = list(warnings.filters)
        for _ in range(3):
            with without_gradients():
                warnings.warn("of the module", stacklevel=1)
        assert warnings.filters == filters
    assert len(shown) == 1
