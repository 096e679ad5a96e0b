"""The `.isvd` format, which `imgsvd.codec` decodes."""

from typing import BinaryIO

from imgsvd import codec
from imgsvd.io.formats import ReadOptions, ScanResult


def scan_file(file: BinaryIO, options: ReadOptions) -> ScanResult:
    stream = codec.Decoder(file, max_samples=options.max_samples).stream
    return ScanResult.from_stream(stream.layout.shape, lambda: stream)
