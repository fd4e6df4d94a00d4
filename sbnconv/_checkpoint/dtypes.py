"""torch's dtypes, and what each file format calls them."""

from typing import NamedTuple


class Dtype(NamedTuple):
    name: str
    itemsize: int
    storage: str | None = None
    safetensors: str | None = None
    pt2: int | None = None


_ALL = (
    Dtype("float64", 8, "DoubleStorage", "F64", 8),
    Dtype("float32", 4, "FloatStorage", "F32", 7),
    Dtype("float16", 2, "HalfStorage", "F16", 6),
    Dtype("bfloat16", 2, "BFloat16Storage", "BF16", 13),
    Dtype("float8_e4m3fn", 1, None, "F8_E4M3", 29),
    Dtype("float8_e5m2", 1, None, "F8_E5M2", 30),
    Dtype("float8_e4m3fnuz", 1, None, "F8_E4M3FNUZ", 31),
    Dtype("float8_e5m2fnuz", 1, None, "F8_E5M2FNUZ", 32),
    Dtype("float8_e8m0fnu", 1, None, "F8_E8M0", 33),
    Dtype("float4_e2m1fn_x2", 1, None, "F4"),
    Dtype("complex128", 16, "ComplexDoubleStorage", None, 11),
    Dtype("complex64", 8, "ComplexFloatStorage", "C64", 10),
    Dtype("complex32", 4, None, None, 9),
    Dtype("bcomplex32", 4),
    Dtype("int64", 8, "LongStorage", "I64", 5),
    Dtype("int32", 4, "IntStorage", "I32", 4),
    Dtype("int16", 2, "ShortStorage", "I16", 3),
    Dtype("int8", 1, "CharStorage", "I8", 2),
    Dtype("uint64", 8, None, "U64", 35),
    Dtype("uint32", 4, None, "U32", 34),
    Dtype("uint16", 2, None, "U16", 28),
    Dtype("uint8", 1, "ByteStorage", "U8", 1),
    Dtype("bool", 1, "BoolStorage", "BOOL", 12),
    Dtype("qint32", 4, "QInt32Storage"),
    Dtype("qint8", 1, "QInt8Storage"),
    Dtype("quint8", 1, "QUInt8Storage"),
    Dtype("quint4x2", 1, "QUInt4x2Storage"),
    Dtype("quint2x4", 1, "QUInt2x4Storage"),
    Dtype("bits16", 2),
    *(Dtype(name, 1) for name in ("bits8", "bits1x8", "bits2x4", "bits4x2")),
    # Only meta tensors and tensor subclasses, such as torchao's, can be saved with these.
    *(Dtype(f"{sign}int{bits}", 1) for sign in ("", "u") for bits in range(1, 8)),
)

BY_NAME = {dtype.name: dtype for dtype in _ALL}
BY_STORAGE = {dtype.storage: dtype for dtype in _ALL if dtype.storage}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in _ALL if dtype.safetensors}
BY_PT2 = {dtype.pt2: dtype for dtype in _ALL if dtype.pt2}
