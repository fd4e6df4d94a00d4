"""Folders of images as people have them."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from sbnconv import SbnconvError
from sbnconv._data import USUAL_NORMALIZATIONS, DataOptions, ModelInputs, open_data
from sbnconv._data.normalization import parse_normalization
from sbnconv._run import open_model_data
from sbnconv._source import InputSpec

RGB = ModelInputs(["x"], image_shape=(3, 6, 8))


def test_a_mixed_folder(tmp_path):
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    Image.new("RGB", (40, 30), (10, 10, 10)).save(tmp_path / "a.JPG")
    Image.new("L", (5, 90), 20).save(tmp_path / "deep/b.png")
    Image.new("RGBA", (9, 9), (30, 30, 30, 255)).save(tmp_path / "deep/er/c.PNG")
    Image.fromarray(np.full((9, 9), 40 * 257, np.uint16)).save(tmp_path / "d.tif")
    for stray in ("labels.csv", "._a.jpg", "Thumbs.db", "cut.jpeg"):
        (tmp_path / stray).write_text("no image")
    samples = open_data(DataOptions(tmp_path, "0..255"), RGB)
    images = np.concatenate([batch["x"] for batch in samples.batches(2)])
    assert images.shape == (4, 3, 6, 8)
    np.testing.assert_allclose(sorted(images.mean((1, 2, 3))), [10, 20, 30, 40], atol=1e-3)
    assert samples.used == 4
    assert "1 file that could not be decoded" in samples.notes()[-1]
    assert "cut.jpeg" in samples.notes()[-1]


def test_a_photograph_is_turned_upright(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.fromarray(pixels[::-1, ::-1]).save(tmp_path / "a.png", exif=exif)
    [image] = open_data(DataOptions(tmp_path / "a.png", "0.5,0.4,0.3/0.2"), RGB).first()["x"]
    np.testing.assert_allclose(image.transpose(1, 2, 0), (pixels / 255 - [0.5, 0.4, 0.3]) / 0.2, atol=1e-5)


@pytest.mark.parametrize("trained", USUAL_NORMALIZATIONS, ids=str)
@pytest.mark.parametrize("form", ["folder", "uint8"])
def test_the_scaling_that_the_model_trained_with_is_chosen(tmp_path, trained, form):
    pixels = np.random.default_rng(0).integers(256, size=(6, 16, 16, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=None))
    model(torch.tensor(trained.apply(pixels.transpose(0, 3, 1, 2))))
    options = DataOptions(tmp_path if form == "folder" else pixels)
    samples = open_model_data(model, options, specs=[InputSpec((1, 3, 16, 16))])
    assert samples.normalization == trained
    assert f"normalised as {trained}, which fits" in samples.notes()[0]


def test_untrained_statistics_choose_nothing_and_the_size_is_one_that_runs(tmp_path):
    Image.new("RGB", (50, 50)).save(tmp_path / "a.png")
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(2 * 28 * 28, 3))
    samples = open_model_data(model, DataOptions(tmp_path))
    assert samples.first()["input"].shape == (1, 1, 28, 28)
    assert "as a guess" in samples.notes()[0]


def test_normalizations_as_people_type_them():
    assert str(parse_normalization("ImageNet")) == "imagenet"
    assert str(parse_normalization("[0.485, 0.456, 0.406] / (0.229, 0.224, 0.225)")) == "imagenet"
    assert str(parse_normalization("127.5/127.5")) == "-1..1"
    assert str(parse_normalization("0/255")) == "0..1"
    assert parse_normalization("0,0,0/255,255,255").apply(np.full((1, 3, 1, 1), 255)).min() == 1
    for text in ("coco", "0.5", "0.5/0", "nan/1"):
        with pytest.raises(SbnconvError, match="--normalize"):
            parse_normalization(text)


def test_normalize_is_refused_where_it_would_do_nothing(tmp_path):
    with pytest.raises(SbnconvError, match="goes in as it is"):
        open_data(DataOptions(np.zeros((2, 3, 6, 8)), "imagenet"), RGB)
    with pytest.raises(SbnconvError, match="holds no images"):
        open_data(DataOptions(tmp_path), RGB)


def test_deep_pixels_are_not_clipped(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 2 2 65535 " + bytes([40] * 8))
    Image.fromarray(np.full((9, 9), 0.5, np.float32)).save(tmp_path / "depth.tif")
    samples = open_data(DataOptions(tmp_path, "0..255"), RGB)
    np.testing.assert_allclose(samples.first(2)["x"], np.full((1, 3, 6, 8), 40), atol=1e-3)
    assert "no fixed range" in samples.notes()[-1]
