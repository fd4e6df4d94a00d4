"""Reading a file and writing it again gives what `torch.load` gives for the original."""

import argparse
import collections
import enum
import gzip
import pathlib
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.serialization import config

from sbnconv import SbnconvError
from sbnconv._checkpoint import (
    Global,
    Storage,
    count_devices,
    move_tensors,
    read_checkpoint,
    tensors_in,
    walk,
    write_checkpoint,
)
from sbnconv._checkpoint.values import read_array, stored_values
from tests.equality import assert_same
from tests.helpers import load, save

pytestmark = pytest.mark.filterwarnings("ignore")

Point = collections.namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = 1


class Tagged(torch.Tensor):
    pass


class Listy(list):
    class Nested:
        pass


class KeywordOnly:
    def __new__(cls, *, size):
        return super().__new__(cls)

    def __getnewargs_ex__(self):
        return (), {"size": 1}


class OwnSetter:
    """Pickled as cloudpickle does functions: a call whose result is thrown away."""

    def __reduce__(self):
        return OwnSetter, (), {"value": 3}, None, None, set_state


def set_state(target, state):
    vars(target).update(state)


class HoldsOwner:
    def __init__(self, owner):
        self.owner = owner

    def __reduce__(self):
        return HoldsOwner, (self.owner,)


DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
ZIP_ONLY_DTYPES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16]


@st.composite
def tensors(draw, dtypes=DTYPES):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 9)))
    tensor = (torch.rand(shape, generator=generator) * 9).to(draw(st.sampled_from(dtypes)))
    views = [lambda t: t, lambda t: t.expand(3, *t.shape)]
    if shape:
        views += [lambda t: t.transpose(0, -1), lambda t: t[1:], lambda t: t[..., ::2]]
    return draw(st.sampled_from(views))(tensor)


def containers(children):
    keys = st.text(max_size=4) | st.integers() | st.tuples(st.integers(), st.text(max_size=2))
    mappings = st.dictionaries(keys, children, max_size=4)
    return st.one_of(
        st.lists(children, max_size=4),
        st.lists(children, max_size=4).map(tuple),
        st.lists(children, max_size=3).map(Listy),
        mappings,
        mappings.map(collections.OrderedDict),
        mappings.map(lambda items: collections.defaultdict(list, items)),
        st.builds(Point, children, children),
        st.builds(argparse.Namespace, value=children),
        children.map(lambda child: [child, child]),
        children.map(with_cycle),
    )


def with_cycle(child):
    holder = argparse.Namespace(child=child)
    holder.back = ([holder],)
    return holder.back


LEAVES = st.one_of(
    tensors(),
    tensors().map(lambda tensor: [tensor, tensor.detach(), tensor.reshape(-1)[:1]]),
    tensors([torch.float32]).map(torch.nn.Parameter),
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    st.sets(st.integers(), max_size=3),
    st.frozensets(st.text(max_size=2), max_size=3),
    st.sampled_from([np.float32(2), np.arange(4.0), Colour.RED, Listy.Nested, pathlib.PurePosixPath("a")]),
    st.sampled_from(
        [torch.float16, torch.Size([1]), torch.device("cuda:1"), bytearray(b"\xff"), 2j, 1 << 3000]
    ),
)
TREES = st.recursive(LEAVES, containers, max_leaves=12)


def rewritten(path):
    out = path.with_name("out.pt")
    write_checkpoint(read_checkpoint(path), out)
    return out


@pytest.mark.slow
@settings(max_examples=100)
@given(value=TREES, zipped=st.booleans(), protocol=st.integers(1, 5))
def test_any_value_survives(tmp_path_factory, value, zipped, protocol):
    path = tmp_path_factory.getbasetemp() / "in.pt"
    torch.save(value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    expected, out = load(path), rewritten(path)
    assert_same(expected, load(out))
    assert_same(expected, load(out, mmap=True))


@pytest.mark.slow
@settings(max_examples=50)
@given(tensor=tensors(DTYPES + ZIP_ONLY_DTYPES))
def test_values_are_torchs(tmp_path_factory, tensor):
    found = read_checkpoint(save(tensor, tmp_path_factory.getbasetemp() / "in.pt")).root
    expected = tensor.double().numpy()
    assert np.array_equal(read_array(found).astype(np.float64), expected)
    streamed = {value for piece in stored_values(found) for value in piece.astype(np.float64)}
    assert streamed == set(expected.flat)


def test_a_large_strided_view_streams_only_its_own_elements(tmp_path):
    view = torch.arange(3_000_000, dtype=torch.float64).reshape(3, 1000, 1000)[::2, 1::3, 5:]
    pieces = list(stored_values(read_checkpoint(save(view, tmp_path / "in.pt")).root))
    assert np.array_equal(np.concatenate(pieces), view.flatten().numpy())
    assert max(piece.nbytes for piece in pieces) <= 1 << 20


def with_attribute(tensor):
    tensor.note = "kept"
    return tensor


KINDS = {
    "float8": (lambda: torch.ones(3).to(torch.float8_e4m3fn), "dense"),
    "complex": (lambda: torch.randn(3, dtype=torch.complex64).conj(), "dense"),
    "negated": (lambda: torch.randn(3)._neg_view(), "dense"),
    "attribute": (lambda: with_attribute(torch.randn(3)), "dense"),
    "parameter with attribute": (lambda: with_attribute(torch.nn.Parameter(torch.randn(3))), "dense"),
    "subclass": (lambda: torch.randn(3).as_subclass(Tagged), "dense"),
    "coo": (lambda: torch.eye(3).to_sparse(), "sparse"),
    "csr": (lambda: torch.eye(3).to_sparse_csr(), "sparse"),
    "quantized": (lambda: torch.quantize_per_tensor(torch.randn(3), 0.1, 0, torch.qint8), "quantized"),
    "per channel": (
        lambda: torch.quantize_per_channel(
            torch.randn(3, 2), torch.ones(3), torch.zeros(3).long(), 0, torch.qint8
        ),
        "quantized",
    ),
    "meta": (lambda: torch.empty(3, device="meta"), "meta"),
    "int4": (lambda: torch.empty(3, dtype=torch.int4, device="meta"), "meta"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
    "lazy": (torch.nn.UninitializedParameter, "uninitialised"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tensor_is_counted_once_and_survives(tmp_path, kind):
    make, form = KINDS[kind]
    path = save({"t": make()}, tmp_path / "in.pt")
    [(name, tensor)] = tensors_in(read_checkpoint(path).root)
    assert (name, tensor.form) == ("t", form)
    assert_same(load(path), load(rewritten(path)))
    if form == "dense" and kind != "float8":
        assert np.array_equal(
            read_array(tensor), load(path)["t"].detach().resolve_conj().resolve_neg().numpy()
        )


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"meta", "int4", "lazy"}))
def test_every_kind_of_tensor_moves_off_cuda(tmp_path, kind):
    path = save(KINDS[kind][0](), tmp_path / "in.pt", "cuda:3")
    checkpoint = read_checkpoint(path)
    assert count_devices(checkpoint.root) == {"cuda:3": 1}
    assert move_tensors(checkpoint.root, "cpu").moved
    write_checkpoint(checkpoint, tmp_path / "out.pt")
    assert_same(load(path, map_location="cpu"), load(tmp_path / "out.pt"))


def cycle_through_arguments():
    owner = []
    owner.append(HoldsOwner(owner))
    return owner[0]


@pytest.mark.parametrize("make", [lambda: KeywordOnly(size=1), OwnSetter, cycle_through_arguments])
def test_unusual_reductions_survive(tmp_path, make):
    path = save(make(), tmp_path / "in.pt", pickle_protocol=4)
    assert_same(load(path), load(rewritten(path)))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_weights_come_out_loadable_with_weights_only(tmp_path, protocol):
    state = {"model": torch.nn.BatchNorm1d(3).state_dict(), "seen": {1}, "blob": b"\xff"}
    path = save(state, tmp_path / "in.pt", pickle_protocol=protocol)
    assert_same(load(path), torch.load(rewritten(path), weights_only=True))


def test_output_is_stored_aligned_and_right_under_calculated_offsets(tmp_path):
    state = {f"t{size}": torch.randn(size) for size in (1, 3, 17, 1000, 0, 5)}
    out = rewritten(save(state, tmp_path / "in.pt"))
    with config.patch({"load.calculate_storage_offsets": True}):
        loaded = load(out, mmap=True)
    assert_same(state, loaded)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded.values())
    with zipfile.ZipFile(out) as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize("protocol", range(6))
def test_plain_pickles_become_torch_files(tmp_path, protocol):
    path = tmp_path / "in.pkl"
    path.write_bytes(pickle.dumps(torch.nn.Sequential(torch.nn.BatchNorm2d(3)), protocol))
    assert read_checkpoint(path).format.name == "pickle"
    assert_same(pickle.loads(path.read_bytes()), load(rewritten(path)))


def test_a_plain_pickles_tensors_stay_on_disk(tmp_path):
    path, weight = tmp_path / "in.pkl", torch.randn(1 << 22)
    path.write_bytes(pickle.dumps({"weight": weight}))
    tracemalloc.start()
    try:
        out = rewritten(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weight.nbytes / 2
    assert torch.equal(load(out)["weight"], weight)


@pytest.mark.parametrize("zipped", [True, False])
def test_gzip_is_seen_through(tmp_path, zipped):
    plain = save(torch.nn.BatchNorm2d(3), tmp_path / "in.pt", _use_new_zipfile_serialization=zipped)
    path = tmp_path / "whatever"
    path.write_bytes(gzip.compress(plain.read_bytes()))
    assert read_checkpoint(path).format.name == ("gzip+torch-zip" if zipped else "gzip+torch-legacy")
    assert_same(load(plain), load(rewritten(path)))


def test_a_deflated_zip64_with_extra_records_is_read_and_keeps_them(tmp_path, monkeypatch):
    state = torch.nn.BatchNorm2d(3).state_dict()
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 8)
    with (
        zipfile.ZipFile(save(state, tmp_path / "a.pt")) as source,
        zipfile.ZipFile(tmp_path / "in.pt", "w", zipfile.ZIP_DEFLATED) as copy,
    ):
        for name in source.namelist():
            copy.writestr(name.replace("a/", "über/", 1), source.read(name))
        copy.writestr("über/extra/card.txt", "mine")
    monkeypatch.undo()
    out = rewritten(tmp_path / "in.pt")
    assert_same(state, load(out, mmap=True))
    with zipfile.ZipFile(out) as archive:
        assert archive.read("archive/extra/card.txt") == b"mine"


def test_a_file_saved_without_checksums_is_not_corrupt(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = save({"w": torch.randn(9)}, tmp_path / "in.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(load(path), load(rewritten(path)))


def legacy_file(path, body, storages=b"", keys=()):
    header = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))
    path.write_bytes(header + body + pickle.dumps(list(keys), 2) + storages)
    return path


def test_python_2_strings_and_classes_keep_their_meaning(tmp_path):
    text, binary = b"U\x05caf\xc3\xa9", b"U\x02\xff\xfe"
    old_style_instance = b"(cargparse\nNamespace\no}U\x01aK\x01sb"
    pairs = b"ccollections\nOrderedDict\n]](U\x01kK\x07ea\x85R"
    body = b"\x80\x02](" + text + binary + old_style_instance + pairs + b"c__builtin__\nunicode\ne."
    path = legacy_file(tmp_path / "in.pt", body)
    out = rewritten(path)
    assert load(out, encoding="bytes")[:2] == ["café".encode(), b"\xff\xfe"]
    assert_same(load(path, encoding="latin1"), load(out, encoding="latin1"))


def test_python_2_text_pickles_may_hold_any_byte(tmp_path):
    path = legacy_file(tmp_path / "in.pt", b"(lp0\nS'caf\\xc3\\xa9'\np1\naS\"it's\"\np2\na.")
    assert load(rewritten(path)) == load(path) == ["café", "it's"]


def test_a_legacy_window_on_a_storage_has_the_right_values(tmp_path):
    identifier = b"(U\x07storagectorch\nFloatStorage\nU\x01aU\x03cpuK\x04(U\x01bK\x01K\x02ttQ"
    body = b"\x80\x02ctorch._utils\n_rebuild_tensor\n(" + identifier + b"K\x00K\x02\x85K\x01\x85tR."
    path = legacy_file(tmp_path / "in.pt", body, struct.pack("<q4f", 4, 10, 11, 12, 13), ["a"])
    assert load(rewritten(path)).tolist() == load(path).tolist() == [11, 12]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["retinaface_mnet025.pth", "minifasnet_v2.pth", "resnet20.th", "affnet_py2.pth", "fastestdet.pth"]
)
def test_public_files_survive(public_checkpoints, tmp_path, name):
    checkpoint = read_checkpoint(public_checkpoints / name)
    write_checkpoint(checkpoint, tmp_path / "out.pt")
    assert list(count_devices(read_checkpoint(tmp_path / "out.pt").root)) == ["cuda:0"]
    expected = load(public_checkpoints / name, map_location="cpu")
    assert_same(expected, load(tmp_path / "out.pt", map_location="cpu", mmap=True))


def test_a_file_replaced_between_reading_and_writing_is_refused(tmp_path):
    path = save({"w": torch.zeros(4)}, tmp_path / "in.pt", _use_new_zipfile_serialization=False)
    checkpoint = read_checkpoint(path)
    save({"w": torch.ones(5)}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(SbnconvError, match="changed while"):
        write_checkpoint(checkpoint, tmp_path / "out.pt")


@settings(max_examples=60)
@given(value=TREES)
def test_the_inventory_has_all_that_a_full_walk_meets(tmp_path_factory, value):
    checkpoint = read_checkpoint(save(value, tmp_path_factory.getbasetemp() / "in.pt"))
    nodes = [node for _, node in walk(checkpoint.root)]
    assert checkpoint.inventory.tensors == list(tensors_in(checkpoint.root))
    assert checkpoint.inventory.imports.keys() == {str(node) for node in nodes if isinstance(node, Global)}
    assert checkpoint.inventory.storages.keys() == {node for node in nodes if isinstance(node, Storage)}
