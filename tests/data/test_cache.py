import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedminimax import Config, InputError
from fedminimax.data.images import cache
from fedminimax.training.build import read_data

PIXELS = np.arange(120, dtype=np.uint8).reshape(5, 2, 3, 4)


class Decoder:
    calls = 0

    def __call__(self):
        self.calls += 1
        time.sleep(0.05)  # Long enough for other readers to arrive.
        return [PIXELS[:2], PIXELS[2:]], {"note": 1}


def load(decoder):
    images, notes = cache.cached(Path("cache"), ["key"], decoder)
    assert (images.tolist(), notes) == (PIXELS.tolist(), {"note": 1})
    return images


def write_folder():
    Path("images").mkdir()
    for number in range(5):
        Image.new("L", (4, 4), 1).save(f"images/{number}.bmp")


def test_readers_that_start_together_decode_once():
    decoder = Decoder()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(load, [decoder] * 4))
    assert decoder.calls == 1


def test_writing_to_the_tensor_leaves_the_file_alone_and_a_new_format_is_decoded_anew(monkeypatch):
    decoder = Decoder()
    load(decoder).zero_()
    load(decoder)
    assert decoder.calls == 1
    monkeypatch.setattr(cache, "FORMAT_VERSION", cache.FORMAT_VERSION + 1)
    load(decoder)
    assert decoder.calls == 2


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda c: c[:5], lambda c: c[:-1], lambda c: b"x" + c[1:], lambda c: bytes(len(c))],
    ids=["empty", "stub", "cut", "one pixel", "zeroed"],
)
def test_a_damaged_file_is_rebuilt(damage):
    load(Decoder())
    (path,) = Path("cache").glob("*.images")
    path.write_bytes(damage(path.read_bytes()))
    load(Decoder())


@pytest.mark.parametrize("settings", [{"dataset": "images"}, {"dataset": "data.npz", "image_size": 6}])
def test_both_parts_lie_in_the_mapped_file(settings):
    write_folder()
    np.savez("data.npz", x=PIXELS, y=[0] * 5)
    dataset = read_data(Config(cache_dir="mapped", **settings))
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(Path.cwd() / "mapped") in line]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    assert all(any(part.values.data_ptr() in span for span in spans) for part in (dataset.train, dataset.test))


def test_a_changed_file_is_noticed():
    def shades():
        dataset = read_data(Config(dataset="images"))
        return sorted(image.max().item() for part in (dataset.train, dataset.test) for image in part.values)

    write_folder()
    assert shades() == [1] * 5
    Image.new("L", (4, 4), 2).save("images/0.bmp")
    os.utime("images/0.bmp", (0, 0))
    assert shades() == [1, 1, 1, 1, 2]


def test_an_unwritable_folder_names_the_flag():
    write_folder()
    with pytest.raises(InputError, match="Point --cache-dir at"):
        read_data(Config(dataset="images", cache_dir="images/0.bmp/cache"))
