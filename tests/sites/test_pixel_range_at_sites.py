"""A site whose images cannot honour the study's --pixel-range is told so, and can join by following the advice."""

import numpy as np

from tests.data.test_pixel_range import REFUSAL, write_folder
from tests.sites.support import invite, log


def test_a_site_of_bytes_joins_a_study_of_deeper_images_only_by_its_own_word(programs):
    write_folder("deep", np.uint16)
    write_folder("bytes")
    invite("east", "west")
    programs.serve("--task", "classify", "--model", "linear", "--rounds", 1, "--pixel-range", "0,100")
    programs.join("east", file="deep")
    programs.join("west", file="bytes")
    assert programs.status("west") == 2
    assert REFUSAL in log("west")
    programs.join("west", "--pixel-range", "0,255", file="bytes")
    programs.finish()
