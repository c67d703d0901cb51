from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.transforms.functional import center_crop, pil_to_tensor, resize, to_pil_image

from fedminimax import Config, InputError
from fedminimax.data.images.decoding import resized
from fedminimax.data.sources.image_folder import read_all_images
from fedminimax.data.specs import ImageSpec
from fedminimax.training.build import read_data


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def decoded(image, name="a.png", shape=None, **options):
    Path("images").mkdir(exist_ok=True)
    image.save(Path("images", name), **options)
    return read_all_images(Path("images"), ImageSpec.of(Config()), shape or 0)[0][-1]


def row(values, dtype=np.uint8):
    return Image.fromarray(np.array([values], dtype=dtype))


def with_palette(*colours):
    image = row([0, 1])
    image.putpalette(colours)
    return image


@pytest.mark.parametrize(
    ("image", "name", "options", "expected"),
    [
        (row([0, 9]), "a.bmp", {}, [[0], [9]]),
        (row([0, 1], bool), "a.png", {}, [[0], [255]]),
        (row([[7, 255], [7, 0]]), "a.png", {}, [[7], [255]]),
        (row([[1, 2, 3, 255], [1, 2, 3, 0], [0, 0, 255, 51]]), "a.png", {}, [[1, 2, 3], [255] * 3, [204, 204, 255]]),
        (row([[1, 2, 3], [4, 5, 6]]), "a.png", {"transparency": (4, 5, 6)}, [[1, 2, 3], [255] * 3]),
        (with_palette(9, 8, 7, 1, 2, 3), "a.gif", {}, [[9, 8, 7], [1, 2, 3]]),
        (with_palette(9, 8, 7, 1, 2, 3), "a.png", {"transparency": 1}, [[9, 8, 7], [255] * 3]),
        (with_palette(9, 9, 9, 4, 4, 4), "a.png", {}, [[9], [4]]),
        (Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "a.JPG", {}, [[0, 255, 255]]),
        (row([0, 257, 25_700, 65_535], np.uint16), "a.png", {}, [[0], [1], [100], [255]]),
        (row([257, 514], np.uint16), "a.png", {"transparency": 514}, [[1], [255]]),
        (row([257, 25_700], ">u2"), "a.tif", {}, [[1], [100]]),
        (row([257, 25_700], np.int32), "a.pgm", {}, [[1], [100]]),
        (row([0.2, 1], np.float32), "a.tif", {}, [[51], [255]]),
    ],
)
def test_every_kind_of_pixel(image, name, options, expected):
    assert decoded(image, name, **options)[:, 0].T.tolist() == expected


@pytest.mark.parametrize("image", [row([-5, 9], np.int32), row([0, 2], np.float32), row([0, np.nan], np.float32)])
def test_values_with_no_known_white_are_refused(image):
    with pytest.raises(InputError, match=r"a\.tif .*values run from"):
        decoded(image, "a.tif")


def bands(count):
    return [Image.fromarray(band.numpy()) for band in noise(count, 8, 8)]


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png", "a.webp"])
def test_a_file_of_several_pictures_is_refused_by_name(name):
    first, *others = bands(4)
    with pytest.raises(InputError, match=rf"{name} .it has 4 pages or frames"):
        decoded(first, name, save_all=True, append_images=others)


@pytest.mark.parametrize(
    ("mode", "name", "cause"),
    [("RGBX", "a.tif", "4 bands"), ("RGBA", "a.tif", "varies"), ("RGBA", "a.png", "varies"), ("LA", "a.png", "varies")],
)
def test_a_further_band_is_refused_by_name(mode, name, cause):
    with pytest.raises(InputError, match=rf"{name} .*{cause}"):
        decoded(Image.merge(mode, bands(len(mode))), name)


def test_an_opaque_band_a_drawing_and_a_preview_lose_nothing():
    colours, white = Image.merge("RGB", bands(3)), Image.new("L", (8, 8), 255)
    assert decoded(colours.convert("RGBA"), "a.tif").equal(noise(3, 8, 8))
    drawing = Image.merge("LA", [white.point(lambda _: 0), *bands(1)])
    assert decoded(drawing, "b.png")[0].equal(255 - noise(1, 8, 8)[0])
    assert decoded(white, "c.jpg", format="MPO", save_all=True, append_images=bands(1)).min() == 255


def test_the_first_page_is_read_on_request_and_is_not_cached_for_other_runs():
    first, *others = bands(3)
    Path("images").mkdir()
    for number in range(10):
        first.save(f"images/{number}.tif", save_all=True, append_images=others)
    assert read_data(Config(dataset="images", whole_files=False)).train.values[0, 0].equal(noise(3, 8, 8)[0])
    with pytest.raises(InputError, match="3 pages"):
        read_data(Config(dataset="images"))


def test_one_colour_image_gives_all_three_channels():
    decoded(row([[1, 2, 3]]))
    assert decoded(row([9]), "b.png").flatten().tolist() == [9, 9, 9]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied(name, orientation, turns):
    stored = torch.zeros(3, 16, 32, dtype=torch.uint8)
    stored[:, :8, :8] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    assert torch.equal(decoded(to_pil_image(stored), name, exif=exif) > 127, stored.rot90(turns, (1, 2)) > 127)


@pytest.mark.parametrize("size", [(218, 178), (20, 47), (9, 9), (16, 31)])
def test_scaling_is_torchvisions_resize_and_centre_crop(size):
    images = noise(2, 3, *size)
    picture = to_pil_image(images[0])
    expected = pil_to_tensor(center_crop(resize(picture, 16), 16))
    assert torch.equal(decoded(picture, shape=(3, 16, 16)), expected)
    torch.testing.assert_close(resized(images, 16)[0], expected, atol=1, rtol=0)
    floats = images.double() / 100 - 1
    torch.testing.assert_close(resized(floats, 16), center_crop(resize(floats, 16), 16))


def test_a_large_photograph_loses_nothing_to_fast_decoding():
    actual = decoded(to_pil_image(noise(1, 6, 9)).resize((900, 600)), "a.jpg", (1, 16, 16))
    with Image.open("images/a.jpg") as whole:
        torch.testing.assert_close(actual, pil_to_tensor(center_crop(resize(whole, 16), 16)), atol=3, rtol=0)


def test_image_size_applies_to_floats_and_bytes():
    assert torch.equal(read_data(Config(image_size=16)).test.values, resize(read_data(Config()).test.values, 16))
    for x in (noise(4, 3, 6, 8), 255 - noise(4, 3, 6, 8)):
        np.savez("data.npz", x=x.numpy(), y=[0, 1, 0, 1], x_test=x[2:].numpy(), y_test=[0, 1])
        dataset = read_data(Config(dataset="data.npz", image_size=12))
        torch.testing.assert_close(dataset.train.values, center_crop(resize(x, 12), 12), atol=1, rtol=0)
        assert torch.equal(dataset.test.values, dataset.train.values[2:])


@pytest.mark.parametrize("shape", [(5,), (8, 8), (8, 8, 3)])
def test_image_size_is_refused_for_other_data(shape):
    np.savez("data.npz", x=np.zeros((10, *shape)), y=np.arange(10) % 2)
    with pytest.raises(InputError, match="--image-size needs images"):
        read_data(Config(dataset="data.npz", image_size=4))
