"""Folders of images as people have them."""

import os
import struct
import zlib

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn

from sbnconv import SbnconvError
from sbnconv._source import IMAGENET, USUAL_NORMALIZATIONS, InputConfig
from tests.inputs.support import Echo, codes, conv, opened, proposals, rows

PIXELS = np.random.default_rng(0).integers(256, size=(6, 16, 16, 3), dtype=np.uint8)
RAW = {"inputs": "1x3x6x8", "normalize": "0..255"}


@pytest.fixture
def folder(tmp_path):
    for number, image in enumerate(PIXELS):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    return tmp_path


def test_a_mixed_folder(tmp_path):
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    Image.new("RGB", (40, 30), (10, 10, 10)).save(tmp_path / "a.JPG")
    Image.new("L", (5, 90), 20).save(tmp_path / "deep/b.png")
    Image.new("RGBA", (9, 9), (30, 30, 30, 255)).save(tmp_path / "deep/er/c.PNG")
    Image.fromarray(np.full((9, 9), 40 * 257, np.uint16)).save(tmp_path / "d.tif")
    Image.new("RGB", (9, 9), (50, 50, 50)).save(tmp_path / "e.tga")
    (tmp_path / "f.pgm").write_bytes(b"P5 2 2 65535 " + bytes([60] * 8))
    for stray in ("labels.csv", "._a.jpg", "Thumbs.db"):
        (tmp_path / stray).write_text("no image")
    inputs = opened(conv(), tmp_path, **RAW)
    np.testing.assert_allclose(rows(inputs).mean((1, 2, 3)), [10, 20, 30, 40, 50, 60], atol=1e-3)
    assert (inputs.notes, inputs.unknowns) == ([], ())


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("cut.jpeg", lambda path: path.write_text("no image")),
        ("phone.heic", lambda path: path.write_text("unknown to Pillow")),
        ("pipe.png", os.mkfifo),
        ("depth.tif", lambda path: Image.fromarray(np.full((9, 9), 0.5, np.float32)).save(path)),
        ("script.png", lambda path: Image.new("RGB", (4, 4)).save(path, "EPS")),
    ],
)
def test_what_is_left_out_is_named(folder, name, make):
    make(folder / name)
    inputs = opened(conv(), folder, **RAW)
    assert len(rows(inputs)) == inputs.samples.used == len(PIXELS)
    [note] = inputs.notes
    assert note.code == "left-out"
    assert name.partition(".")[2] in note


def test_a_stack_of_frames_is_not_cut_in_silence(folder):
    frames = [Image.fromarray(image) for image in PIXELS]
    frames[0].save(folder / "stack.tif", save_all=True, append_images=frames[1:])
    inputs = opened(conv(), folder, **RAW)
    assert (len(rows(inputs)), codes(inputs)) == (7, ["left-out"])


def test_a_dead_link_or_an_empty_folder_is_refused(folder):
    (folder / "empty").mkdir()
    with pytest.raises(SbnconvError, match="empty"):
        opened(conv(), folder / "empty")
    (folder / "cats").symlink_to("unmounted")
    with pytest.raises(SbnconvError, match="cats"):
        opened(conv(), folder)


def test_a_photograph_is_turned_upright(tmp_path):
    pixels = PIXELS[0, :6, :8]
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.fromarray(pixels[::-1, ::-1]).save(tmp_path / "a.png", exif=exif)
    [image] = rows(opened(conv(), tmp_path / "a.png", inputs="3x6x8", normalize="0.5 0.4 0.3/0.2"))
    np.testing.assert_allclose(image.transpose(1, 2, 0), (pixels / 255 - [0.5, 0.4, 0.3]) / 0.2, atol=1e-5)


def test_ten_bits_in_a_grey_file_keep_their_levels(tmp_path):
    levels = np.arange(1024, dtype=np.uint16).reshape(32, 32)
    Image.fromarray(levels).save(tmp_path / "a.png")
    [[image]] = rows(opened(conv(1), tmp_path, inputs="1x1x32x32", normalize=f"0/{1023 / 65535}"))
    np.testing.assert_allclose(image, levels / 1023, atol=1e-5)


@pytest.mark.parametrize(("level", "is_refused"), [(4095, True), (200 * 257, False)])
def test_colour_is_refused_if_its_levels_would_be_lost(tmp_path, level, is_refused):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header, pixel = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), struct.pack(">B3H", 0, *[level] * 3)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(pixel)) + chunk(b"IEND", b"")
    (tmp_path / "deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    if is_refused:
        with pytest.raises(SbnconvError, match=r"deep\.png"):
            opened(conv(), tmp_path, **RAW)
    else:
        np.testing.assert_allclose(rows(opened(conv(), tmp_path, **RAW)), 200, atol=1e-3)


@pytest.mark.parametrize(("names", "are_classes"), [(["b", "a", "10", "9"], True), (["val", "train"], False)])
def test_class_folders_give_torchvisions_labels(tmp_path, names, are_classes):
    for level, name in enumerate(names):
        (tmp_path / name / "more").mkdir(parents=True)
        Image.new("L", (4, 4), level).save(tmp_path / name / "more/a.png")
    [(batch, labels)] = opened(conv(), tmp_path, **RAW).samples.labelled_batches(8)
    assert (labels is not None) == are_classes
    if are_classes:
        theirs = {
            image.getpixel((0, 0))[0]: label for image, label in torchvision.datasets.ImageFolder(tmp_path)
        }
        assert dict(zip(batch["input"][:, 0, 0, 0].round().tolist(), labels.tolist(), strict=True)) == theirs


@pytest.mark.parametrize("trained", USUAL_NORMALIZATIONS, ids=str)
def test_the_size_and_the_scaling_are_only_proposed(folder, trained):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=None))
    model(torch.tensor((PIXELS / 255 - trained.mean) / trained.std).float().permute(0, 3, 1, 2))
    inputs = opened(model, folder, config=InputConfig((1, 3, 224, 224), IMAGENET))
    assert proposals(inputs.unknowns) == {"--input": "1x3x16x16", "--normalize": str(trained)}
    assert codes(inputs) == ["assumed-size", "assumed-normalization"]
    assert inputs.signature.proposed == {"height", "width"}
    assert proposals(opened(model, PIXELS).unknowns) == {"--normalize": str(trained)}


def test_a_proposed_size_is_one_that_runs(folder):
    model = nn.Sequential(conv(1), nn.Flatten(), nn.Linear(2 * 28 * 28, 3))
    assert proposals(opened(model, folder).unknowns) == {"--input": "1x1x28x28", "--normalize": "imagenet"}


def test_a_saved_config_needs_no_question(folder):
    inputs = opened(conv(), folder, config=InputConfig((1, 3, 8, 8), IMAGENET, is_saved=True))
    assert (inputs.signature.shapes_at(), inputs.notes) == ({"input": (1, 3, 8, 8)}, [])
    assert not inputs.unknowns
    assert not inputs.signature.proposed


@pytest.mark.parametrize(
    ("flags", "size", "level"),
    [
        ({}, 5, -1),
        ({"inputs": "1x3x5x5"}, 5, -1),
        ({"inputs": "1x3x7x7"}, 7, -2),
        ({"normalize": "0..1"}, 5, None),
    ],
)
def test_a_processor_prepares_images_unless_the_flags_say_otherwise(folder, flags, size, level):
    def processor(image, resize):
        return np.full((3, 5, 5), -1) if resize else np.full((3, *image.size), -2)

    inputs = opened(conv(), folder, config=InputConfig((1, 3, 5, 5), None, processor, is_saved=True), **flags)
    images = rows(inputs)
    assert images.shape == (6, 3, size, size)
    assert (images >= 0).all() if level is None else (images == level).all()
    assert not inputs.unknowns


@pytest.mark.parametrize(
    ("flag", "shape"), [("1x16x16x3", (6, 16, 16, 3)), ("3x16x16", (6, 3, 16, 16)), ("16x16", (6, 16, 16))]
)
def test_the_flag_gives_the_layout(folder, flag, shape):
    assert rows(opened(Echo(), folder, inputs=flag, normalize="0..1")).shape == shape


def test_a_model_with_other_channels_is_refused(folder):
    with pytest.raises(SbnconvError):
        opened(conv(5), folder, inputs="1xCxHxW")


def test_a_size_that_would_exhaust_the_memory_is_refused(folder):
    with pytest.raises(SbnconvError, match="1x3x90000x90000"):
        opened(conv(), folder, inputs="1x3x90000x90000")
