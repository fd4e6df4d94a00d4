"""What a model takes, and real or synthetic batches that fit it. Never imports torch."""

from sbnconv._inputs.images import ImageFormat
from sbnconv._inputs.inputs import Inputs, open_inputs, settle_sizes
from sbnconv._inputs.samples import Labelled, Samples
from sbnconv._inputs.signature import BATCH, Known, Signature, Sizes, flags_from_dynamic_axes, repeat_to

__all__ = [
    "BATCH",
    "ImageFormat",
    "Inputs",
    "Known",
    "Labelled",
    "Samples",
    "Signature",
    "Sizes",
    "flags_from_dynamic_axes",
    "open_inputs",
    "repeat_to",
    "settle_sizes",
]
