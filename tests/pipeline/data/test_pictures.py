import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline import TensorSpec
from pipeline.data.pictures import Normalization, output_as_picture, picture_as_input, read_picture

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def as_input(tmp_path, picture, shape, dtype="float32", normalization=None, **saving):
    picture.save(tmp_path / "p.png", **saving)
    spec = TensorSpec("x", dtype, shape)
    return picture_as_input(
        read_picture(tmp_path / "p.png"), spec, normalization or Normalization()
    )


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 3, 6, 8), RGB.transpose(2, 0, 1)[None]),
        ((1, 6, 8, 3), RGB[None]),
        (("n", 3, "h", "w"), RGB.transpose(2, 0, 1)[None]),
        ((2, 6, 8, 3), np.stack([RGB, RGB])),
        ((3, 6, 8), RGB.transpose(2, 0, 1)),
        ((1, 1, 6, 8), np.asarray(Image.fromarray(RGB).convert("L"))[None, None]),
    ],
)
def test_layouts(tmp_path, shape, expected):
    array = as_input(tmp_path, Image.fromarray(RGB), shape)
    np.testing.assert_allclose(array, (expected / 255).astype("f"), atol=0.51 / 255, strict=True)


def test_resizing_keeps_height_and_width_apart(tmp_path):
    ramp = Image.fromarray(np.tile(np.arange(0, 240, 6, dtype=np.uint8), (10, 1)))
    array = as_input(tmp_path, ramp, (1, 1, 4, 20))[0, 0]
    assert (np.diff(array, axis=1) > 0).all()
    np.testing.assert_allclose(np.diff(array, axis=0), 0, atol=1e-6)


def test_scale_mean_and_std_are_applied_and_undone(tmp_path):
    normalization = Normalization(2 / 255, (0.1, 0.2, 0.3), (0.5, 1, 2))
    array = as_input(tmp_path, Image.fromarray(RGB), (1, 6, 8, 3), normalization=normalization)
    np.testing.assert_allclose(array[0], (RGB / 127.5 - [0.1, 0.2, 0.3]) / [0.5, 1, 2], atol=1e-6)
    np.testing.assert_array_equal(output_as_picture("y", array, normalization, None), RGB)


def test_an_integer_input_takes_the_pixels_as_they_are(tmp_path):
    np.testing.assert_array_equal(
        as_input(tmp_path, Image.fromarray(RGB), (6, 8, 3), "uint8"), RGB, strict=True
    )


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P", "I;16"])
def test_every_kind_of_picture_reads_alike(tmp_path, mode):
    grey = RGB[..., 0]
    picture = (
        Image.fromarray(grey.astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(grey).convert(mode)
    )
    np.testing.assert_allclose(
        as_input(tmp_path, picture, (1, 3, 6, 8))[0], [grey / 255] * 3, atol=1e-6
    )


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    array = as_input(tmp_path, Image.fromarray(RGB), ("h", "w", 3), "uint8", exif=exif)
    np.testing.assert_array_equal(array, np.rot90(RGB, -1))


def test_luma_gets_its_colour_back(tmp_path):
    luma = as_input(tmp_path, Image.fromarray(RGB), (1, 1, 6, 8))
    picture = output_as_picture("y", luma, Normalization(), read_picture(tmp_path / "p.png"))
    np.testing.assert_array_equal(picture, RGB)


def test_what_is_not_a_picture_is_refused(tmp_path):
    with pytest.raises(pipeline.InputError, match=r"\[1, 128\], which is not a picture"):
        as_input(tmp_path, Image.fromarray(RGB), (1, 128))
    with pytest.raises(pipeline.UsageError, match="--mean has 3 values"):
        as_input(
            tmp_path,
            Image.fromarray(RGB),
            (1, 1, 6, 8),
            normalization=Normalization(mean=(1, 2, 3)),
        )
    with pytest.raises(pipeline.UsageError, match="not a picture"):
        output_as_picture("logits", np.zeros((1, 1000), "f"), Normalization(), None)
