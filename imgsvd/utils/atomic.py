"""Atomic file writes, which replace an existing file only on request and inherit from their sources."""

import filecmp
import io
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, takewhile
from pathlib import Path
from typing import BinaryIO

from imgsvd.utils.errors import ImgsvdError

type StrPath = str | os.PathLike[str]

# `Path` collapses "://" to ":/". A scheme has at least two characters, unlike a Windows drive letter.
URL_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]+:[/\\]")

_temporary_files: set[Path] = set()  # those that this process is writing


class _DescriptorlessFile(io.BufferedRandom):
    """Hides its descriptor: NumPy and Pillow would write to it directly, and can miss a full disk."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


def write_bytes(
    path: StrPath, data: bytes, *, overwrite: bool = False, sources: Sequence[os.stat_result] = ()
) -> None:
    """Write `data` to `path` atomically, with permissions no wider than those of any of `sources`."""
    with prefix_errors(path), open_atomic(Path(path), overwrite=overwrite, sources=sources) as file:
        file.write(data)


def check_local_path(path: StrPath) -> None:
    """Raise if `path` is a URL, which would otherwise name a local directory such as `s3:`."""
    if URL_PATTERN.match(os.fspath(path)):
        raise ImgsvdError("the path is a URL, but only local files are supported; pass a local path")


@contextmanager
def prefix_errors(path: StrPath) -> Iterator[None]:
    """Convert `ImgsvdError` and `OSError` to an `ImgsvdError` of one line that starts with `path`."""
    if not isinstance(path, str | os.PathLike):
        raise ImgsvdError(f"path must be a string or a Path, got {type(path).__name__}")
    try:
        yield
    except ImgsvdError as error:
        raise ImgsvdError(f"{path}: {error}") from error.__cause__
    except OSError as error:
        raise ImgsvdError(f"{path}: {(error.strerror or str(error)).lower()}") from error


@contextmanager
def open_atomic(
    target: Path,
    *,
    overwrite: bool,
    allow_identical: bool = False,
    sources: Sequence[os.stat_result] = (),
    inherits_time: bool = False,
) -> Iterator[BinaryIO]:
    """Yield a hidden temporary file, which is renamed to `target` if the block raises no exception.

    With `allow_identical`, an existing `target` with the same content is not an error. The file's permissions
    are no wider than those of any of `sources`. With `inherits_time` it gets their latest modification time.
    """
    check_local_path(target)
    _make_directories(target.parent)
    existing_mode = _get_existing_permissions(target, overwrite or allow_identical)
    temporary = target.parent / f".imgsvd-{os.urandom(8).hex()}.tmp"
    _temporary_files.add(temporary)
    try:
        opener = partial(os.open, mode=_restrict_permissions(0o666, None, sources))
        with _DescriptorlessFile(io.FileIO(temporary, "x+", opener=opener)) as file:
            with suppress(OSError):  # some file systems have no permissions
                status = temporary.stat()
                mode = status.st_mode & 0o777 if existing_mode is None else existing_mode
                temporary.chmod(_restrict_permissions(mode, status.st_gid, sources))
            yield file
        if inherits_time and sources:
            with suppress(OSError):  # some network drives reject it
                os.utime(temporary, ns=(time.time_ns(), max(source.st_mtime_ns for source in sources)))
        may_exist = allow_identical and not overwrite and target.is_file()
        if may_exist and not filecmp.cmp(temporary, target, shallow=False):
            raise ImgsvdError(f"{target} exists and differs from the new result; replace it with --overwrite")
        if overwrite or may_exist:
            temporary.replace(target)
        else:
            _rename_exclusive(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
        _temporary_files.discard(temporary)


def discard_temporary_files() -> None:
    """Remove the temporary files of a process that is about to exit without finishing its writes."""
    for temporary in _temporary_files.copy():
        with suppress(OSError):  # Windows cannot remove an open file
            temporary.unlink()


def _make_directories(directory: Path) -> None:
    """Create `directory` and its parents. `mkdir(parents=True)` recurses, and fails at 1,000 levels."""
    missing = takewhile(lambda path: not os.path.lexists(path), chain([directory], directory.parents))
    for path in reversed(list(missing)):
        path.mkdir(exist_ok=True)


def _get_existing_permissions(target: Path, may_exist: bool) -> int | None:
    """Return the permissions of an existing `target`, so that a replaced private file stays private."""
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        raise ImgsvdError("this is a directory or a device, not a file; choose another name")
    if not may_exist:
        raise _make_exists_error()
    return mode & 0o777


def _restrict_permissions(mode: int, group_id: int | None, sources: Sequence[os.stat_result]) -> int:
    """Return `mode` without the access that any of `sources` denies, for a file in the group `group_id`."""
    for source in sources if os.name == "posix" else ():  # on Windows the mode is only a read-only flag
        mode &= source.st_mode | stat.S_IRUSR
        if group_id not in (None, source.st_gid):  # any user may be in either class of the source
            mode &= 0o700 | 0o011 * (source.st_mode & source.st_mode >> 3 & 0o007)
    return mode


def _rename_exclusive(temporary: Path, target: Path) -> None:
    """Rename `temporary` to `target` in one step that fails if `target` exists."""
    try:
        try:
            target.hardlink_to(temporary)
        except OSError:  # FAT and many network drives have no links; an existing name fails here too
            _reserve_and_rename(temporary, target)
    except FileExistsError as error:
        raise _make_exists_error() from error


def _reserve_and_rename(temporary: Path, target: Path) -> None:
    target.touch(exist_ok=False)
    try:
        temporary.replace(target)
    finally:
        if temporary.exists():  # an empty file must not be mistaken for the result
            target.unlink()


def _make_exists_error() -> ImgsvdError:
    return ImgsvdError("the file exists; replace it with --overwrite (overwrite=True in Python)")
