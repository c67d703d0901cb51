"""A module that insists on inputs of some form trains, loads and predicts. Made-up rows never stand in its way."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn

from fedminimax import Config, Evaluation, InputError, Losses, Task, load, train
from fedminimax.utils.inputs import packed, parts_of, unpacked
from tests.support import build
from tests.tasks.test_limits import fit, people

pytestmark = pytest.mark.filterwarnings("ignore:.*falls short")

START, END, VOCABULARY = 7, 2, 20
TOKENS = torch.randint(8, VOCABULARY, (40, 5), generator=torch.Generator().manual_seed(0))
TOKENS[:, 0], TOKENS[:, -1] = START, END
LABELS = torch.arange(len(TOKENS)) % 2
NAMED = {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}
PUBLIC = torch.tensor([[START, 3, 3, 3, END], [START, 4, 4, 4, END]])
SHORT = {"algorithm": "FedAvg", "clients": 2, "partition": "iid", "rounds": 1, "local_steps": 1, "batch_size": 4}
SHORT |= {"primal_lr": 0.1}
PRIVATE = {"dp": "example", "epsilon": 8, "privacy_seed": 1}


class Strict(nn.Module):
    """Every row must begin with the start token."""

    def __init__(self, ending=lambda logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head, self.ending = nn.Embedding(VOCABULARY, 4), nn.Linear(4, 1), ending

    def forward(self, input_ids):
        if (input_ids[:, 0] != START).any():
            raise ValueError("A row lacks the start token.")
        return self.ending(self.head(self.words(input_ids).mean(1)))


def logits_of(trained):
    """What the trained weights give, in a module that nothing has adapted."""
    plain = Strict()
    plain.load_state_dict(trained.state_dict())
    return plain(TOKENS).detach().flatten().numpy()


def scores_of(model, inputs):
    return model.predict(inputs)["score"].to_numpy()


INPUTS = {"integers": TOKENS, "whole floats": TOKENS.float(), "named": NAMED}
ENDINGS = {
    "logits": lambda logits: logits,
    "a tuple": lambda logits: (torch.zeros(3), logits),
    "a dictionary": lambda logits: {"logits": logits},
    "a sigmoid": torch.sigmoid,
}


@pytest.mark.parametrize(
    ("inputs", "ending"), [("integers", "logits"), ("named", "a tuple"), *(("whole floats", each) for each in ENDINGS)]
)
def test_a_module_that_rejects_made_up_rows_loads_and_predicts_its_logits(inputs, ending):
    result = train(Config(dataset=(INPUTS[inputs], LABELS), model=Strict(ENDINGS[ending]), **SHORT))
    for given in (Strict(ENDINGS[ending]), result.model):
        found = scores_of(load(result.folder, model=given), INPUTS[inputs])
        np.testing.assert_allclose(found, logits_of(result.model), atol=1e-5)


def test_the_model_file_says_the_same_of_the_network_whatever_the_rows():
    def facts(tokens):
        result = train(Config(dataset=(tokens.float(), LABELS), model=Strict(torch.sigmoid), **SHORT))
        with safe_open(result.folder / "model.safetensors", "pt") as file:
            return json.loads(file.metadata()["fedminimax"])

    one, other = facts(TOKENS), facts(TOKENS[:, [0, 1, 1, 1, 4]])
    assert {name for name in one if one[name] != other[name]} <= {"decision", "shortfall"}


@pytest.mark.parametrize(
    "settings", [{"personal": "head"}, {"task": "constrained", "constraint": "false_positive_rate"}]
)
def test_it_trains_with_features_that_try_the_network_themselves(settings):
    result = train(Config(dataset=(TOKENS, LABELS), model=Strict(), **SHORT | settings))
    assert not torch.equal(result.model.words.weight, Strict().words.weight)


class OwnNetwork(Task):
    """It does not go through `classifier`."""

    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.model = config.model
        self.primal, self.dual = {"network": self.model}, {}

    def losses(self, point, batch):
        return Losses((point.run("network", batch.inputs)[..., 0] - batch.labels).square())

    def evaluate(self, samples):
        return Evaluation({"mean": self.outputs(self.model, samples).mean().item()})


@pytest.mark.parametrize(
    ("inputs", "public", "task"),
    [(TOKENS, PUBLIC, "auc"), (NAMED, dict.fromkeys(NAMED, PUBLIC), "classify"), (TOKENS, PUBLIC, OwnNetwork)],
    ids=["integers", "named", "own task"],
)
def test_a_private_run_asks_for_made_up_inputs_and_is_then_tried_on_those_alone(inputs, public, task):
    settings, net, seen = {"dataset": (inputs, LABELS), "task": task} | SHORT | PRIVATE, Strict(), []
    with pytest.raises(InputError, match=r"lacks the start token\. [^.].*made_up_inputs"):
        build(model=net, **settings)
    net.made_up_inputs = public
    with net.words.register_forward_pre_hook(lambda _, given: seen.extend(given[0].tolist())):
        build(model=net, **settings)
    assert seen
    assert not [row for row in seen if row in TOKENS.tolist()]
    result = train(Config(model=net, **settings))
    torch.testing.assert_close(load(result.folder, model=Strict()).network(TOKENS), result.model(TOKENS))


@pytest.mark.parametrize(
    ("public", "message"), [(PUBLIC[:1], r"shape \(2, 5\)"), (PUBLIC[[0, 0]], "two that differ")], ids=["one", "equal"]
)
def test_unfit_made_up_inputs_are_refused(public, message):
    net = Strict()
    net.made_up_inputs = public
    with pytest.raises(InputError, match=message):
        build(dataset=(TOKENS, LABELS), model=net, **SHORT | PRIVATE)


def test_an_int8_model_loads_once_it_has_made_up_inputs():
    result, net = train(Config(dataset=(TOKENS, LABELS), model=Strict(), quantize="int8", **SHORT)), Strict()
    with pytest.raises(InputError, match="made_up_inputs"):
        load(result.folder, model=net)
    net.made_up_inputs = PUBLIC
    torch.testing.assert_close(load(result.folder, model=net).network(TOKENS), result.model(TOKENS))


def test_a_fault_of_the_real_rows_is_not_blamed_on_their_names():
    with pytest.raises(InputError, match=r"lacks the start token\. Check that their names, shapes and values"):
        build(dataset=({"input_ids": TOKENS + 1}, LABELS), model=Strict(), **SHORT)


def bart(**settings):
    import transformers

    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(vocab_size=VOCABULARY, d_model=8, num_labels=1, init_std=0.3, **sizes, **settings)
    torch.manual_seed(0)
    return transformers.BartForSequenceClassification(config)


@pytest.mark.parametrize("privacy", [{}, PRIVATE], ids=["plain", "private"])
def test_a_classifier_that_needs_an_end_token_needs_nothing_more_and_is_compared_when_loaded(privacy):
    result, plain = train(Config(dataset=(NAMED, LABELS), model=bart(), **SHORT | privacy)), bart().eval()
    plain.load_state_dict(result.model.state_dict())
    expected = plain(**NAMED).logits.detach()
    torch.testing.assert_close(result.model(**NAMED), expected)
    np.testing.assert_allclose(scores_of(load(result.folder, model=bart()), NAMED), expected[:, 0], atol=1e-5)
    with pytest.raises(InputError, match="computes something else"):
        load(result.folder, model=bart(activation_function="tanh"))


def test_the_sentences_on_which_model_files_hold_outputs_stay_as_they_are():
    from fedminimax.models.made_up import sentences

    net, parts = nn.Identity(), parts_of(NAMED)
    net.config = SimpleNamespace(vocab_size=VOCABULARY, bos_token_id=0, pad_token_id=1, eos_token_id=END)
    found = unpacked(sentences(net, packed(NAMED)[:2], parts), parts)
    assert found["input_ids"].tolist() == [[3, 4, 3, 4, END], [5, 6, 5, 6, END]]
    assert found["attention_mask"].tolist() == [[1, 1, 1, 1, 1], [1, 1, 1, 1, 0]]


class NoZeros(nn.Sequential):
    def forward(self, x):
        if (x == 0).any():
            raise ValueError("A value is missing.")
        return super().forward(x)


def test_a_limit_between_groups_is_corrected_without_made_up_rows():
    def scores(kind):
        torch.manual_seed(0)
        fit(people(rows=600), model=kind(nn.Linear(4, 1)), label="y", rounds=1, eval_every=1, overwrite=True)
        return load("run", model=kind(nn.Linear(4, 1))).predict("table.csv")["score"].to_numpy()

    np.testing.assert_allclose(scores(NoZeros), scores(nn.Sequential), atol=1e-3)
