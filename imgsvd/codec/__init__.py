"""The .isvd format, which docs/format.md specifies: encode a `Picture` to bytes and decode it.

The encoder and each method's decoder are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from imgsvd.codec.constants import MAGIC, VERSION, CodingMethod
from imgsvd.codec.container.header import Header
from imgsvd.codec.decoder import Decoder, decode, open_stream, read_header, verify_bytes, verify_file
from imgsvd.codec.target import Target

if TYPE_CHECKING:
    from imgsvd.codec.encoder import (
        encode,
        encode_factors,
        encode_measured,
        estimate_factors_size,
        write_stream,
    )
    from imgsvd.codec.writer import EncodingResult
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'imgsvd.codec' has no attribute {name!r}")
        return getattr(import_module("imgsvd.codec.encoder"), name)


__all__ = [
    "MAGIC",
    "VERSION",
    "CodingMethod",
    "Decoder",
    "EncodingResult",
    "Header",
    "Target",
    "decode",
    "encode",
    "encode_factors",
    "encode_measured",
    "estimate_factors_size",
    "open_stream",
    "read_header",
    "verify_bytes",
    "verify_file",
    "write_stream",
]
