"""Job planning: determine the output paths of all jobs before any file is written."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imgsvd import io
from imgsvd.batch.inputs import BatchInput
from imgsvd.batch.job import STDIO_PATH, BatchSettings, Job, JobOutcome, OutputFile, format_error
from imgsvd.batch.outputs import OutputPathRegistry, make_stale_output_error, validate_existing_output
from imgsvd.utils.errors import ImgsvdError

# An output path with one of these extensions is a file, even if the command cannot write that format.
KNOWN_EXTENSIONS = {
    *io.READ_EXTENSIONS,
    *io.WRITE_EXTENSIONS,
    *(".csv", ".html", ".json", ".pdf", ".svg"),
    *(".avi", ".mkv", ".mov", ".mp4", ".webm"),
    *(".dcm", ".exr", ".fits", ".h5", ".jp2", ".jxl", ".nii", ".npz"),
}

OUTPUT_EXISTS_REASON = "its output exists"
# The ctime of a file that inherits no time exceeds its mtime only by the delay of the final rename.
MAX_RENAME_DELAY_NS = 10**8


@dataclass(frozen=True)
class Destination:
    """An output file or directory. If both are None, each output is written next to its input."""

    file: Path | None = None
    directory: Path | None = None

    @classmethod
    def parse_option(cls, out: str | None) -> Destination:
        """Parse the -o value `out`: a file if it is `-` or has a known extension, otherwise a directory."""
        if out is None:
            return cls()
        if out == str(STDIO_PATH):
            return cls(file=STDIO_PATH)
        path = Path(out)
        names_directory = out.endswith(("/", os.sep)) or path.is_dir()
        is_file = path.suffix.lower() in KNOWN_EXTENSIONS and not names_directory
        return cls(file=path) if is_file else cls(directory=path)

    @property
    def extension(self) -> str | None:
        """The lowercase extension of `file`, or None."""
        return None if self.file is None else self.file.suffix.lower() or None


@dataclass(frozen=True)
class OutputNaming:
    """The pattern of output names: the full input name, a tag such as ".r20", and an extension."""

    tags: tuple[str, ...]
    extensions: tuple[str, ...]  # several if the format depends on the image
    removed_extension: str | None = None  # an input extension to strip from output names
    inherits_time: bool = True  # whether outputs get the input's modification time; False for reports
    # Takes (job, output index, path); returns why the existing file does not match the request, or None.
    find_mismatch: Callable[[Job, int, Path], str | None] | None = None

    def build_stems(self, source: BatchInput, destination: Destination) -> list[str]:
        if destination.file is not None:
            return [str(destination.file.with_suffix(""))]
        path = Path(source.file)
        if destination.directory is not None:
            path = destination.directory / source.name
        elif source.stack_files:
            path = path.parent / Path(source.name).name
        if path.suffix.lower() == self.removed_extension:
            path = path.with_suffix("")
        return [f"{path}{tag}" for tag in self.tags]


def plan_job(
    source: BatchInput,
    settings: BatchSettings,
    registry: OutputPathRegistry,
    naming: OutputNaming | None,
    destination: Destination,
) -> Job | JobOutcome[Any]:
    """Return the job for `source`, or its outcome if planning already skips or fails it."""
    job = Job(source.file, source.name, settings, stack_files=source.stack_files)
    if source.error is not None:
        return JobOutcome(job, "failed", reason=source.error)
    if source.file in registry.generated_inputs:
        return JobOutcome(job, "skipped", reason="it is the output of another input")
    try:
        job.input_stats = tuple(path.stat() for path in job.paths)
        job.input_bytes = sum(stat.st_size for stat in job.input_stats)
        if naming is None:
            return job
        job.extensions, job.inherits_time = naming.extensions, naming.inherits_time
        if destination.file and destination.extension:
            job.extensions = (destination.file.suffix,)
        for index, stem in enumerate(naming.build_stems(source, destination)):
            candidates = [stem + extension for extension in job.extensions]
            existing = destination.file != STDIO_PATH and registry.reserve_path(candidates, source)
            if existing and _is_up_to_date(job, index, path := Path(existing), naming):
                job.skipped_outputs += (OutputFile(str(path), path.stat().st_size),)
            else:
                job.output_stems[index] = stem
    except (ImgsvdError, OSError) as error:
        return JobOutcome(job, "failed", reason=format_error(error))
    return job if job.output_stems else JobOutcome(job, "skipped", reason=OUTPUT_EXISTS_REASON)


def _is_up_to_date(job: Job, index: int, path: Path, naming: OutputNaming) -> bool:
    """Return whether to skip the existing output at `path`, and raise if it is known to be stale.

    Versions of an input that inherits its own modification time differ only in ctime, which chmod and copying
    also change. After such a change, or if `path` has inherited another time, the job runs again, and fails
    unless it reproduces the file.
    """
    status, modified_ns = path.stat(), max(stat.st_mtime_ns for stat in job.input_stats)
    validate_existing_output(path, modified_ns)
    if mismatch := naming.find_mismatch and naming.find_mismatch(job, index, path):
        raise make_stale_output_error(path, mismatch)
    is_input_changed = any(stat.st_ctime_ns > status.st_ctime_ns for stat in job.input_stats)
    has_other_time = modified_ns < status.st_mtime_ns < status.st_ctime_ns - MAX_RENAME_DELAY_NS
    return not (job.inherits_time and (is_input_changed or has_other_time))
