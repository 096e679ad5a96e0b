"""Detection of scientific formats that only their own libraries read, for errors that name the format."""

import re
import zlib
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

RECIPE_REMEDY = "see docs/adapters.md#other-scientific-formats for a one-line conversion"
HEADER_BYTES = 4096  # enough for every signature, also when the file is compressed with gzip
MAX_PROBED_FILES = 8  # of a directory; a DICOM series may be accompanied by a few other files

_SIGNATURES = {
    "HDF5": rb"(.{512}){0,4}\x89HDF\r\n\x1a\n",  # a user block may precede it, as in MATLAB's files
    "NIfTI": rb".{344}n[+i]1\0|.{4}n[+i]2\0",
    "DICOM": rb".{128}DICM",
    "FITS": rb"SIMPLE  = ",
    "Zarr": rb'PK\x03\x04.{26}[\w/.-]*(zarr\.json|\.z(array|group|attrs))|\s*\{.*"zarr_format"',
}
_ZARR_METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")


def describe_unsupported_format(file: BinaryIO) -> str | None:
    """Return an error message that names the format of `file`, or None if the format is unknown."""
    header = file.read(HEADER_BYTES)
    with suppress(zlib.error):
        header = zlib.decompressobj(wbits=31).decompress(header, HEADER_BYTES)  # 31 selects gzip
    names = (name for name, signature in _SIGNATURES.items() if re.match(signature, header, re.DOTALL))
    return next(map(format_unsupported_message, names), None)


def describe_unsupported_directory(path: Path) -> str | None:
    """Like `describe_unsupported_format`, for a directory that is a Zarr store or contains such files."""
    with suppress(OSError):
        if any((path / name).is_file() for name in _ZARR_METADATA_FILES):
            return format_unsupported_message("Zarr")
        for entry in islice(filter(Path.is_file, path.iterdir()), MAX_PROBED_FILES):
            with entry.open("rb") as file:
                if not entry.suffix.startswith(".nc") and (message := describe_unsupported_format(file)):
                    return message
    return None


def format_unsupported_message(format_name: str) -> str:
    return f"this is {format_name} data, which imgsvd does not read directly; {RECIPE_REMEDY}"
