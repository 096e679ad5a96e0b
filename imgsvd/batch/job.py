"""A job: one input of a batch, its planned outputs, and its outcome."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from imgsvd import io
from imgsvd.batch.notes import capture_warnings
from imgsvd.image.layout import Layout
from imgsvd.image.picture import Picture
from imgsvd.image.stream import Stream
from imgsvd.utils.atomic import open_atomic
from imgsvd.utils.errors import ImgsvdError

# Denotes standard input as an input path, and standard output as an output path.
STDIO_PATH = Path("-")

# Peak memory of a job per image sample, measured on photographs. Reports and analyses hold several float64
# copies, whereas reading, encoding and writing use row blocks or float32.
HEAVY_BYTES_PER_SAMPLE, LIGHT_BYTES_PER_SAMPLE = 40, 16
# Peak memory of a streaming job: 300 MB on a 16-bit 512 × 512 movie, plus a margin for wider dtypes.
STREAMING_PEAK_BYTES = 500 * 10**6

ALPHA_INFERRED_NOTE = "the last channel of this array is treated as alpha; if it is a band, add --no-alpha"
AXES_IGNORED_NOTE = "--axes applies only to .npy arrays; other files use their stored axes"


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    """Settings shared by all jobs of a batch."""

    overwrite: bool = False
    skip_existing: bool = False
    read_options: io.ReadOptions = field(default_factory=io.ReadOptions)
    bytes_per_sample: int = HEAVY_BYTES_PER_SAMPLE
    is_streaming: bool = False
    base_directory: Path = Path()  # for relative paths, if workers have another working directory
    stdin_path: Path | None = None  # temporary copy of standard input
    stdout_path: Path | None = None  # temporary file that is later copied to standard output

    @property
    def max_samples(self) -> int:
        return self.read_options.max_samples


class OutputFile(NamedTuple):
    file: str
    size: int  # in bytes


@dataclass(slots=True)
class Job:
    """One input and the outputs to write for it."""

    file: str  # as passed on the command line
    name: str  # POSIX path relative to the inputs, so it does not disclose their parent directories
    settings: BatchSettings
    output_stems: dict[int, str] = field(default_factory=dict)  # tag index -> path without extension
    extensions: tuple[str, ...] = ()  # the reserved extensions; the job's function selects one
    stack_files: tuple[str, ...] = ()  # with --stack, the files that contain the frames
    input_bytes: int = 0
    input_stats: tuple[os.stat_result, ...] = ()  # of `paths`, before they are read
    inherits_time: bool = True  # whether outputs get the input's modification time
    written_outputs: list[OutputFile] = field(default_factory=list)
    skipped_outputs: tuple[OutputFile, ...] = ()  # existing outputs that --skip-existing preserves
    notes: list[str] = field(default_factory=list)  # printed after the job completes
    dropped_metadata: tuple[str, ...] = ()  # names of input metadata missing from an output

    @property
    def path(self) -> Path:
        if self.settings.stdin_path and self.file == str(STDIO_PATH):
            return self.settings.stdin_path
        return self.settings.base_directory / self.file

    @property
    def paths(self) -> list[Path]:
        """The files to read: the single input, or all files of a stack."""
        return [self.settings.base_directory / file for file in self.stack_files] or [self.path]

    @contextmanager
    def open_input(self) -> Iterator[Stream]:
        """Open the input as a stream that reads samples on demand."""
        with capture_warnings(self.add_note), self._open_stream() as stream:
            self._add_layout_notes(stream.layout)
            yield stream

    def read_input(self) -> Picture:
        """Read the entire input into memory."""
        if self.stack_files:
            with self.open_input() as stream:
                return stream.load()
        picture = io.read(self.path, **asdict(self.settings.read_options))
        self._add_layout_notes(picture.layout)
        return picture

    def count_samples(self) -> int:
        """Return the input's sample count from its header, assuming equally sized files in a stack."""
        return len(self.paths) * io.count_samples(self.paths[0], self.settings.read_options)

    def estimate_memory(self) -> int:
        """Return the peak memory in bytes, or 0 if the input exceeds `max_samples` and will be rejected."""
        sample_count, settings = self.count_samples(), self.settings
        if settings.is_streaming and io.detect_format(self.paths[0]).supports_streaming:
            return min(settings.bytes_per_sample * sample_count, STREAMING_PEAK_BYTES)
        return settings.bytes_per_sample * sample_count if sample_count <= settings.max_samples else 0

    @contextmanager
    def create_output(self, index: int = 0, extension: str | None = None) -> Iterator[BinaryIO]:
        """Open output `index` for an atomic write, and append it to `written_outputs` on success.

        `extension` is required only if several extensions are reserved.
        """
        name = self.get_output_name(index, extension)
        path = self.get_output_path(name)
        try:  # A cluster retries a job whose worker dies, so the first attempt may have written the file.
            with open_atomic(
                path,
                overwrite=self.settings.overwrite,
                allow_identical=True,
                sources=self.input_stats,
                inherits_time=self.inherits_time,
            ) as file:
                yield file
        except OSError as error:
            raise ImgsvdError(f"{name}: {(error.strerror or str(error)).lower()}") from error
        self.written_outputs.append(OutputFile(name, path.stat().st_size))

    def write_output(self, data: bytes, index: int = 0) -> OutputFile:
        """Write `data` as output `index`; see `create_output`."""
        with self.create_output(index) as file:
            file.write(data)
        return self.written_outputs[-1]

    def get_output_name(self, index: int, extension: str | None) -> str:
        if self.settings.stdout_path:
            return str(STDIO_PATH)
        return self.output_stems[index] + (extension or self.extensions[0])

    def get_output_path(self, name: str) -> Path:
        return self.settings.stdout_path or self.settings.base_directory / name

    def add_note(self, message: str) -> None:
        """Add `message` as a note that starts with the input's name."""
        self.notes.append(f"{self.file}: {message.removeprefix(f'{self.path}: ')}")

    def record_dropped_metadata(self, *names: str) -> None:
        """Record the `names` of input metadata that an output does not store."""
        self.dropped_metadata = tuple(dict.fromkeys([*self.dropped_metadata, *names]))

    def _open_stream(self) -> AbstractContextManager[Stream]:
        options = self.settings.read_options
        return io.open_stack(self.paths, options) if self.stack_files else io.open_stream(self.path, options)

    def _add_layout_notes(self, layout: Layout) -> None:
        """Add notes on inferred alpha and ignored --axes. Only .npy arrays store neither."""
        options = self.settings.read_options
        is_alpha_inferred = layout.has_alpha and options.alpha is None
        if not (is_alpha_inferred or options.axes):
            return
        is_array = io.detect_format(self.paths[0]).name == "NPY"
        if is_array and is_alpha_inferred:
            self.add_note(ALPHA_INFERRED_NOTE)
        if options.axes and not is_array:
            self.notes.append(AXES_IGNORED_NOTE)


@dataclass(frozen=True, slots=True)
class JobOutcome[T]:
    """The status of a job, with its return value or the reason that it was skipped or failed."""

    job: Job
    status: Literal["done", "skipped", "failed"]
    value: T | None = None
    reason: str = ""


def run_job[T](function: Callable[[Job], T], job: Job) -> JobOutcome[T]:
    """Call `function` on `job`. An exception fails only this job, and becomes a one-line reason."""
    try:
        with capture_warnings(job.add_note):
            return JobOutcome(job, "done", function(job))
    except Exception as error:
        return JobOutcome(job, "failed", reason=format_error(error).removeprefix(f"{job.path}: "))


def format_error(error: BaseException) -> str:
    """Format `error` as a one-line message."""
    if isinstance(error, ImgsvdError):
        return str(error)
    if isinstance(error, MemoryError):
        return "ran out of memory; try --jobs 1, or a machine with more memory"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"unexpected {type(error).__name__}: {' '.join(str(error).split())}"
