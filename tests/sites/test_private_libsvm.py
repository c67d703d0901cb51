"""A private study of synthetic LIBSVM files."""

from pathlib import Path

import numpy as np
import pytest

from fedminimax.runs.storage.saved import read_model_file
from tests.sites.support import NAMES, UNMASKED, invite

FLAGS = ["--model", "linear", "--rounds", 2, "--local-steps", 1, "--dp", "example", "--epsilon", 12, "--clip", 1]


@pytest.mark.parametrize("words", [[], pytest.param(UNMASKED, marks=pytest.mark.slow)], ids=["masked", "unmasked"])
def test_common_features_are_found_and_scaled_and_that_of_one_row_is_not_named(words, programs):
    rng = np.random.default_rng(0)
    for site in NAMES:
        x = rng.normal(size=(1500, 3)) * [1000, 1, 1]
        only_here = " 7:{}" if site == "east" else ""
        lines = [f"{int(a > 0)} 1:{a} 2:{b}{only_here.format(c)}" for a, b, c in x]
        lines[0] += " 7777:1"
        Path(f"{site}.libsvm").write_text("\n".join(lines))
    invite(*NAMES)
    programs.serve(*FLAGS, *words)
    for site in NAMES:
        programs.join(site, file=f"{site}.libsvm")
    programs.finish()
    encoding = read_model_file(Path("runs/west/model.safetensors"))[1]["encoding"]
    assert (encoding["indices"], encoding["noisy"]) == ([1, 2, 7], True)
    assert 500 < encoding["scale"][0] < 2000
    assert '"7777"' not in Path("run/agreement.json").read_text()
