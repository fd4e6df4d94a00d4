import contextlib
import copyreg
import gzip
import json
import lzma
import pickle
import pickletools
import random
import shutil
import tarfile
import zipfile

import pytest
import torch

from sbnconv import SbnconvError
from sbnconv._checkpoint import limits, read_checkpoint, write_checkpoint
from sbnconv._convert import ConvertOptions, convert_file
from sbnconv._layers import Goal
from sbnconv._source import Source
from tests.checkpoint.files import OTHER_FORMS, WRITERS, mutated, saved_as, with_record
from tests.helpers import SAMPLES, cli, cli_error, cli_json, load, save

SAMPLE = (SAMPLES / "shapes.pt").read_bytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (SAMPLE[:-300], "truncated"),
        (gzip.compress(SAMPLE)[:-300], "truncated"),
        (pickle.dumps({"a": [1.0] * 50})[:-40], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html><title>Sign in</title>", "HTML page"),
        (lzma.compress(SAMPLE), "xz"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (bytes(4096), "zeros"),
        (b'{"epochs": 3}', "weight_map"),
        (b'{"weight_map": ', "not valid JSON"),
        (b"epoch,loss\n1,0.5\n", "not a checkpoint"),
        (b"<\0\0\0PTMF" + bytes(40), "unsupported: it is TorchScript in the flatbuffer format"),
        (b"\x80\x02cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81\xff\xff.", "unsupported: joblib"),
        (b"\x80\x02\x82\x01.", "unsupported: its pickle uses an extension code"),
        (b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\nN\x85R.", "unsupported: a call of torch._utils"),
        (b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n)R.", "unsupported: a call of torch._utils"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_checkpoint_is_named(tmp_path, content, cause):
    path = tmp_path / "model.pt"
    path.write_bytes(content)
    message = cli_error("convert", path)
    assert message.startswith(f"sbnconv: {path}: ")
    assert cause in message
    assert message.count("\n") == 1
    assert cause in cli_json("convert", path, status=2)["error"]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["torch-legacy", "safetensors"])
def test_missing_tensor_bytes_are_truncation(tmp_path, name):
    path = saved_as(name, tmp_path)
    path.write_bytes(path.read_bytes()[:-5])
    assert "truncated" in cli_error("convert", path)


def test_missing_paths_and_plain_folders(tmp_path):
    assert "no such file" in cli_error("convert", tmp_path / "absent.pt")
    shutil.copy(SAMPLES / "shapes.pt", tmp_path)
    assert "it holds shapes.pt" in cli_error("convert", tmp_path)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_names_the_checkpoint_inside(tmp_path, kind):
    path = tmp_path / "release"
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.write(SAMPLES / "shapes.pt", "weights/best.pt")
    else:
        with tarfile.open(path, "w:gz" if kind == "gztar" else "w") as archive:
            archive.add(SAMPLES / "shapes.pt", "weights/best.pt")
    assert "archive that holds weights/best.pt. Unpack it" in cli_error("convert", path)


def test_lone_and_missing_shards(tmp_path):
    folder = saved_as("sharded", tmp_path)
    first = folder / "model-00001-of-00002.safetensors"
    assert "one shard of several" in cli_error("convert", first)
    first.unlink()
    assert f"{first.name} is missing" in cli_error("convert", folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "../other"}}))
    assert "outside its own folder" in cli_error("convert", folder)


def test_lone_and_missing_distributed_shards(tmp_path):
    folder = saved_as("torch-distributed", tmp_path)
    renamed = (folder / "__0_0.distcp").rename(tmp_path / "model.pt")
    assert "one shard of a distributed checkpoint" in cli_error("convert", renamed)
    assert "__0_0.distcp is missing" in cli_error("convert", folder)
    renamed.rename(folder / "__0_0.distcp")
    (folder / ".metadata").unlink()
    assert "no .metadata" in cli_error("convert", folder)


def test_sizes_that_do_not_fit_the_file(tmp_path):
    short = with_record(save(torch.ones(77), tmp_path / "a.pt"), "data/0", lambda content: content[:-4])
    assert "304 bytes where 308 are expected" in cli_error("convert", short)
    wide = with_record(
        save(torch.ones(77), tmp_path / "b.pt"), "data.pkl", lambda c: c.replace(b"KM\x85", b"KN\x85")
    )
    assert "shape [78] needs 312 bytes" in cli_error("convert", wide)


def test_a_corrupt_tensor_is_named_and_never_given_a_fresh_checksum(tmp_path):
    path = save({"fine": torch.zeros(4), "hurt": torch.full((4,), 1.5)}, tmp_path / "in.pt")
    path.write_bytes(path.read_bytes().replace(b"\0\0\xc0\x3f", b"\0\0\xc0\x3e", 1))
    assert load(path)["hurt"][0] != 1.5
    assert "bytes of hurt do not match their checksum" in cli_error(
        "convert", path, "-o", tmp_path / "out.pt"
    )
    assert list(tmp_path.iterdir()) == [path]


def test_a_corrupt_pickle_is_refused(tmp_path):
    path = save({"epoch_count": 3}, tmp_path / "in.pt")
    path.write_bytes(path.read_bytes().replace(b"epoch_count", b"epoch_mount"))
    assert "data.pkl does not match its checksum" in cli_error("convert", path)


def test_data_after_the_checkpoint_is_not_dropped_in_silence(tmp_path):
    path = tmp_path / "in.pkl"
    path.write_bytes(pickle.dumps({"a": 1}) + pickle.dumps("second"))
    assert "bytes follow the pickle" in cli_error("convert", path, "-o", tmp_path / "out.pt")


class MakesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_in_a_file_runs(tmp_path):
    marker = tmp_path / "ran"
    model = torch.nn.BatchNorm1d(2)
    model.extra = MakesFile(marker)
    path = save(model, tmp_path / "in.pt")
    assert cli("convert", path).exit_code == 0
    assert not marker.exists()
    load(tmp_path / "in.sync.pt").extra.close()
    assert marker.exists()


@pytest.mark.parametrize(
    "call", [b"(S'%s'\nios\nmkdir\n", b"(cos\nmkdir\nS'%s'\no", b"cos\nmkdir\n(S'%s'\ntR"], ids=str
)
def test_no_instruction_calls_anything(tmp_path, monkeypatch, call):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.pkl").write_bytes(b"\x80\x02" + call % b"ran" + b".")
    assert read_checkpoint(tmp_path / "in.pkl").root.args == ("ran",)
    assert not (tmp_path / "ran").exists()


def test_a_registered_extension_is_not_fetched(tmp_path, request):
    copyreg.add_extension("builtins", "len", 241)
    request.addfinalizer(lambda: copyreg.remove_extension("builtins", "len", 241))
    (tmp_path / "in.pkl").write_bytes(pickle.dumps(len, 2))
    assert pickle.loads((tmp_path / "in.pkl").read_bytes()) is len  # which fills pickle's cache
    assert "unsupported" in cli_error("convert", tmp_path / "in.pkl")


DOUBLING = b"".join(b"h\x00h\x00\x86q\x000" for _ in range(80))


@pytest.mark.parametrize(
    ("instructions", "limit"),
    [
        (b"]" * 5000 + b"a" * 4999, "nested more than 2,000 deep"),
        (b"(" * 5000, "nested more than 2,000 deep"),
        (b"})q\x000" + DOUBLING + b"h\x00Ns", "key has more than 1,000 parts"),
        (b"]" + b"]a" * 20_000, "more than 10,000 objects"),
        (b"N" + b"\x94" * 20_000, "more than 10,000 objects"),
        (b"N" + b"N0" * 60_000, "more than 100,000 instructions"),
        (b"V" + b"x" * 200_000 + b"\n" + b"N0" * 60_000, "more than 100,000 instructions"),
        (b"\x8f(" + b")q\x000" + DOUBLING + b"h\x00\x90", "key has more than 1,000 parts"),
    ],
    ids=["lists", "marks", "key", "objects", "memo", "instructions", "after a long line", "set"],
)
def test_limits(tmp_path, monkeypatch, instructions, limit):
    monkeypatch.setattr(limits, "MAX_OBJECTS", 10_000)
    monkeypatch.setattr(limits, "MAX_INSTRUCTIONS", 100_000)
    (tmp_path / "in.pkl").write_bytes(b"\x80\x02" + instructions + b".")
    assert limit in cli_error("convert", tmp_path / "in.pkl")


@pytest.mark.slow
@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_objects_are_counted_exactly(tmp_path, monkeypatch, protocol):
    path, value = tmp_path / "in.pkl", [(n, "\x94]" * (n % 200), 0.5) for n in range(3000)]
    path.write_bytes(pickle.dumps([Goal, value], protocol))
    objects = sum(op.name.endswith(("PUT", "MEMOIZE")) for op, _, _ in pickletools.genops(path.read_bytes()))
    monkeypatch.setattr(limits, "MAX_OBJECTS", objects)
    assert read_checkpoint(path).root[1] == value
    monkeypatch.setattr(limits, "MAX_OBJECTS", objects - 10)
    with pytest.raises(SbnconvError, match="objects"):
        read_checkpoint(path)


def test_a_zip_with_too_many_records_is_refused_by_its_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENSORS", 100)
    path = save([torch.ones(1) for _ in range(100)], tmp_path / "in.pt")
    assert "lists more than 100 records" in cli_error("convert", path)


def test_decompression_is_bounded_and_cleans_up(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DECOMPRESSED_BYTES", 1 << 20)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    path = tmp_path / "in.gz"
    path.write_bytes(gzip.compress(bytes(3 << 20)))
    assert "decompresses to more than 1.0 MiB" in cli_error("convert", path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_zip_that_declares_too_much_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DECOMPRESSED_BYTES", 1 << 20)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with (
        zipfile.ZipFile(save(torch.zeros(1 << 20), tmp_path / "stored.pt")) as stored,
        zipfile.ZipFile(tmp_path / "in.pt", "w", zipfile.ZIP_DEFLATED) as deflated,
    ):
        for name in stored.namelist():
            deflated.writestr(name, stored.read(name))
    assert "decompresses to more than 1.0 MiB" in cli_error("convert", tmp_path / "in.pt")


def test_an_old_parameter_cannot_hold_itself(tmp_path):
    path = tmp_path / "in.pkl"
    path.write_bytes(b"\x80\x02ctorch.nn.parameter\nParameter\n)Rq\x00(h\x00NN\x88\x89tb.")
    parameter = read_checkpoint(path).root
    assert parameter.is_parameter
    assert not parameter.args[0].is_parameter


@pytest.mark.parametrize("opcode", [pickle.BINBYTES8, pickle.BINUNICODE8, pickle.BYTEARRAY8])
def test_huge_claims_allocate_nothing(tmp_path, opcode):
    path = tmp_path / "in.pkl"
    path.write_bytes(b"\x80\x04" + opcode + (1 << 60).to_bytes(8, "little") + b"abc.")
    assert "truncated" in cli_error("convert", path)
    path.write_bytes(b"\x80\x02]r\xff\xff\xff\xff.")
    assert read_checkpoint(path).root == []


def test_nesting_just_inside_the_limit_is_rewritten(tmp_path):
    (tmp_path / "in.pkl").write_bytes(b"\x80\x02" + b"]" * 1900 + b"a" * 1899 + b".")
    write_checkpoint(read_checkpoint(tmp_path / "in.pkl"), tmp_path / "out.pt")
    value, depth = load(tmp_path / "out.pt"), 1
    while value:
        value, depth = value[0], depth + 1
    assert depth == 1900


def test_a_module_with_two_to_the_sixty_names_converts(tmp_path, monkeypatch):
    monkeypatch.setattr("sbnconv._layers.modules._MAX_REPEAT_VISITS", 2000)
    model, tuples = torch.nn.BatchNorm1d(2), ()
    for _ in range(60):
        model, tuples = torch.nn.Sequential(model, model), (tuples, tuples)
    path = save([model, tuples], tmp_path / "in.pt")
    assert [layer["action"] for layer in cli_json("convert", path)["layers"]] == ["converted"]
    assert (tmp_path / "in.sync.pt").stat().st_size < 2 * path.stat().st_size
    assert "too many names" in cli_error("convert", path, "--exclude", "*", "--force")


MUTATIONS = 100


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:invalid escape")
@pytest.mark.parametrize("name", WRITERS | OTHER_FORMS)
def test_mutations_give_a_result_or_our_error(tmp_path, name):
    path = saved_as(name, tmp_path)
    originals = {file: file.read_bytes() for file in (sorted(path.iterdir()) if path.is_dir() else [path])}
    rng = random.Random(name)
    refused = 0
    for _ in range(MUTATIONS):
        for file, content in originals.items():
            file.write_bytes(content)
        file = rng.choice(list(originals))
        if zipfile.is_zipfile(file) and file == path and rng.random() < 0.7:
            # With a right checksum, so that the damage gets past that check.
            with_record(
                file,
                (".pkl", ".json", ".py", ".npy"),
                lambda content: mutated(content, rng) if rng.random() < 0.6 else content,
            )
        elif name.startswith("gzip") and rng.random() < 0.5:
            file.write_bytes(gzip.compress(mutated(gzip.decompress(originals[file]), rng)))
        else:
            file.write_bytes(mutated(originals[file], rng))
        refused += 1
        with contextlib.suppress(SbnconvError):
            read_checkpoint(path)
            refused -= 1
            convert_file(Source(path), ConvertOptions(Goal("sync"), dry_run=True))
            options = ConvertOptions(
                Goal("plain"), tmp_path / "out", strip_prefix=True, device="cpu", force=True
            )
            convert_file(Source(path), options)
    assert 0 < refused < MUTATIONS
