"""A command that carries a run on may leave out what one of its flags needs, since the run has it."""

import pytest

from fedminimax import Config, InputError, train

SHORT = {"model": "linear", "clients": 2, "rounds": 1, "local_steps": 1, "charts": False, "out": "run"}


@pytest.mark.parametrize(
    ("given", "left_out"), [({"fold": 1}, {"folds": 2}), ({"dp": "client"}, {"epsilon": 8, "clip": 0.001})]
)
def test_the_run_has_what_a_flag_needs(given, left_out):
    train(Config(**SHORT, **given, **left_out))
    again = train(Config(out="run", **given)).config
    assert {name: getattr(again, name) for name in left_out} == left_out
    with pytest.raises(InputError, match="needs"):
        train(Config(out="run", overwrite=True, **given))


def test_one_fold_does_not_take_the_place_of_a_whole_cross_validation():
    folder = train(Config(**SHORT, folds=2)).folder
    before = (folder / "config.toml").read_text()
    for given in ({}, {"folds": 2}):
        with pytest.raises(InputError, match=r"all the folds.* --out \S*fold-1"):
            train(Config(out="run", fold=1, **given))
    assert (folder / "config.toml").read_text() == before
    assert train(Config(out="run/fold-1", fold=1, rounds=2)).metrics[-1]["round"] == 2
