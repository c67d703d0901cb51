"""Config files, sweep files and logs as people type or save them."""

from pathlib import Path

import pytest

from fedminimax import Config, InputError
from fedminimax.config.data_kinds import kind_of
from fedminimax.experiments.sweeps import grids


def written(text, name="settings.toml"):
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


@pytest.mark.parametrize("read", [Config.from_file, lambda path: grids.read(path, {})], ids=["config", "sweep"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rounds = 2.000", "may mean 2 or 2000"),
        (r'data_dir = "C:\temp\new"', "single quotes"),
        ("seed = 1\nrounds =\N{NO-BREAK SPACE}2", r"The line is 'rounds =\\xa02'"),
        ("", "is empty"),
    ],
)
def test_what_would_be_misread_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(written(text))


def test_values_in_quotes_and_with_decimals_keep_their_meaning():
    text = """
        rounds = 20.0
        server_lr = 1.000
        missing = "['refused', 'a, b']"
        model_args = { last_relu = "false", gain = 2.000 }
    """
    config = Config.from_file(written(text))
    assert (config.rounds, config.server_lr, config.missing) == (20, 1, ("refused", "a, b"))
    assert config.model_args["last_relu"] is False
    assert type(config.model_args["gain"]) is float


@pytest.mark.parametrize("line", ["1.48E+09,316,2,5,fe,R", "1,48E+09;316;2;5;fe;R", "1478198376.1,0316,2.0,05,fe,R"])
def test_a_can_log_that_a_spreadsheet_has_saved_is_no_table(line):
    assert kind_of(str(written(f"{line}\n" * 5, "log.csv"))) == "can"
