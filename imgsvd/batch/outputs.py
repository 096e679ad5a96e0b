"""Output path reservation, and validation of the existing outputs that --skip-existing preserves."""

import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from imgsvd import io
from imgsvd.batch.inputs import BatchInput
from imgsvd.batch.job import BatchSettings
from imgsvd.batch.paths import DirectoryResolver, get_file_id, normalize_name
from imgsvd.utils.errors import ImgsvdError

# FAT's resolution. Those of other file systems divide it: 1 s, 10 ms, 1 µs, 100 ns or 1 ns.
COARSEST_TIME_RESOLUTION_NS = 2 * 10**9


def validate_existing_output(path: Path, modified_ns: int) -> None:
    """Raise if `path` is empty, corrupt, or older than the input's modification time, `modified_ns`."""
    status = path.stat()
    if not status.st_size:
        raise make_stale_output_error(path, "is empty")
    # The output's file system may have rounded an inherited time down to a multiple of its resolution.
    if status.st_mtime_ns + math.gcd(status.st_mtime_ns, COARSEST_TIME_RESOLUTION_NS) <= modified_ns:
        raise make_stale_output_error(path, "is older than its input")
    if path.suffix.lower() in io.READ_EXTENSIONS:
        try:
            io.check_file_complete(path)
        except ImgsvdError as error:
            raise make_stale_output_error(path, "is corrupt or is not an image") from error


def validate_derived_outputs(existing: Sequence[Path], primary_path: Path) -> None:
    """Raise if one of the `existing` files may derive from an earlier version of `primary_path`.

    Derived files are written after the primary file, so they must not be older than it.
    """
    for path in existing:
        if primary_path not in existing or path.stat().st_mtime_ns < primary_path.stat().st_mtime_ns:
            raise make_stale_output_error(path, f"may belong to another {primary_path.name}")


def make_stale_output_error(path: Path, reason: str) -> ImgsvdError:
    return ImgsvdError(f"{path} {reason}, so --skip-existing cannot skip it; replace it with --overwrite")


class OutputPathRegistry:
    """Tracks the inputs and reserved outputs of a run, so that no output overwrites either."""

    def __init__(self, inputs: Sequence[BatchInput], settings: BatchSettings) -> None:
        self._settings = settings
        self._resolver = DirectoryResolver()
        files = (file for source in inputs for file in source.stack_files or [source.file])
        self._input_ids = set(map(get_file_id, files)) - {None}
        # Inputs that may be outputs of an earlier run. An explicitly named file is never replaced, so it
        # qualifies only with --skip-existing, which replaces nothing.
        self._possible_outputs = {
            self._resolver.resolve_parent(source.file): source
            for source in inputs
            if source.is_discovered or settings.skip_existing
        }
        self._reserved: dict[str, list[str]] = {}  # normalized path -> exact spellings
        self.generated_inputs: set[str] = set()  # inputs that an earlier run generated from others

    def reserve_path(self, candidates: Sequence[str], owner: BatchInput | None = None) -> str | None:
        """Reserve all `candidates` for one output. Return the existing one to skip, if any.

        `owner` is the input that the output is named after.
        """
        for candidate in candidates:
            self._register_path(candidate)
        existing = [candidate for candidate in candidates if os.path.lexists(candidate)]
        for path in existing:
            self._check_existing(path, owner)
        return existing[0] if existing and self._settings.skip_existing else None

    def _register_path(self, path: str) -> None:
        resolved = self._resolver.resolve_parent(path)
        spellings = self._reserved.setdefault(normalize_name(resolved), [])
        if resolved in spellings or (spellings and _is_case_insensitive(Path(resolved).parent)):
            raise ImgsvdError(
                f"two outputs have the same path {path}; rename an input, or choose another output"
            )
        spellings.append(resolved)

    def _check_existing(self, path: str, owner: BatchInput | None) -> None:
        if Path(path).is_dir():
            raise ImgsvdError(f"{path} is a directory; move it, or choose another output with -o")
        generated = self._possible_outputs.get(self._resolver.resolve_parent(path))
        if owner and generated and generated != owner:
            self.generated_inputs.add(generated.file)
        elif get_file_id(path) in self._input_ids:
            raise ImgsvdError(
                f"{path} is an input, which is never overwritten; choose another output with -o"
            )
        if not (self._settings.overwrite or self._settings.skip_existing):
            raise ImgsvdError(f"{path} exists; replace it with --overwrite, or skip it with --skip-existing")


def _is_case_insensitive(directory: Path) -> bool:
    """Return whether the file system that contains, or will contain, `directory` ignores case."""
    existing = next(parent for parent in (directory, *directory.parents) if parent.is_dir())
    with tempfile.NamedTemporaryFile(dir=existing, prefix=".imgsvd-", suffix=".tmp") as probe:
        return Path(probe.name).with_suffix(".TMP").exists()
