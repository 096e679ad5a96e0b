"""Translate a command line into jobs: find the inputs and reserve their outputs."""

import os
import tempfile
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import click

from imgsvd import io
from imgsvd.batch import outputs
from imgsvd.batch.inputs import BatchInput, find_inputs, merge_into_stack
from imgsvd.batch.job import STDIO_PATH, BatchSettings, Job, JobOutcome
from imgsvd.batch.plan import OUTPUT_EXISTS_REASON, Destination, OutputNaming, plan_job
from imgsvd.cli.terminal import Terminal, copy_stdin

DEFAULT_DESTINATION = Destination()


class RunOptions(NamedTuple):
    """The shared command-line options that only the parent process uses."""

    stack: bool
    jobs: int | None
    scheduler: str | None
    json: bool
    quiet: bool


class BatchPlanner:
    """Plans the jobs, and raises usage errors before any file is written."""

    def __init__(self, inputs: Sequence[Path], settings: BatchSettings, options: RunOptions) -> None:
        self.inputs, self.options, self.terminal = inputs, options, Terminal(quiet=options.quiet)
        is_local = options.scheduler is None
        self.settings = settings if is_local else replace(settings, base_directory=Path.cwd())
        self.has_outputs = False
        self._planned: list[Job | JobOutcome[Any]] = []
        self._ignored: list[str] = []  # entries of input directories that are not inputs
        self._registry = outputs.OutputPathRegistry([], settings)
        self._skipped: set[Path] = set()  # reserved outputs that --skip-existing skips
        self._primary_path: Path | None = None  # the reserved output from which the others derive
        self._cleanup = ExitStack()

    def plan_inputs(
        self,
        destination: Destination = DEFAULT_DESTINATION,
        naming: OutputNaming | None = None,
        *,
        extensions: Collection[str] = io.READ_EXTENSIONS,
        is_streaming: bool = False,
    ) -> int:
        """Find the inputs, reserve their outputs if `naming` is set, and return the input count.

        `is_streaming` means that a job holds one block of its input at a time, if the format supports it.
        """
        self.settings = replace(self.settings, is_streaming=is_streaming)
        if naming and destination == DEFAULT_DESTINATION and STDIO_PATH in self.inputs:
            destination = Destination(file=STDIO_PATH)
        directory = destination.directory
        if directory is not None and os.path.lexists(directory) and not directory.is_dir():
            raise click.UsageError(
                f"the output directory {str(directory)!r} is a file; choose another output"
            )
        if (address := self.options.scheduler) and STDIO_PATH in (*self.inputs, destination.file):
            raise click.UsageError(f"--scheduler {address} cannot use - (stdin or stdout); pass files")
        if naming and destination.file == STDIO_PATH:
            self.terminal.reserve_stdout()
            self.settings = replace(self.settings, stdout_path=self._spool_directory / "stdout")
        inputs = self._find_inputs(extensions, excluded=directory)
        if naming:
            self._check_destination(destination, len(inputs) * len(naming.tags))
        self.has_outputs = naming is not None
        self._registry = outputs.OutputPathRegistry(inputs, self.settings)
        self._planned = [
            plan_job(item, self.settings, self._registry, naming, destination) for item in inputs
        ]
        return len(inputs)

    @property
    def jobs(self) -> list[Job]:
        """The jobs to run, as determined by `plan_inputs`."""
        return [job for job in self._planned if isinstance(job, Job)]

    @property
    def input_stats(self) -> list[os.stat_result]:
        """The status of every input file, including those of skipped jobs."""
        jobs = (item if isinstance(item, Job) else item.job for item in self._planned)
        return [stat for job in jobs for stat in job.input_stats]

    def reserve_outputs(self, *paths: Path, is_text: bool = False) -> bool:
        """Reserve `paths` for results that combine all inputs. Return False if all are skipped.

        Call this after `plan_inputs`. The first of several paths is the primary output, and must be saved
        first: the others derive from it, and are never skipped if they may derive from another version.
        Standard output may be a terminal only if `is_text` is set.
        """
        self.has_outputs = True
        if paths == (STDIO_PATH,):
            self.terminal.reserve_stdout(is_text=is_text)
            return True
        skipped = [path for path in paths if self._registry.reserve_path([str(path)])]
        modified_ns = max((stat.st_mtime_ns for stat in self.input_stats), default=0)
        for path in skipped:
            outputs.validate_existing_output(path, modified_ns)
        outputs.validate_derived_outputs(skipped, primary_path=paths[0])
        self._skipped.update(skipped)
        if len(paths) > 1:
            self._primary_path = paths[0]
        elif skipped:
            self.terminal.print_notes(f"{paths[0]} exists and is skipped")
        return len(skipped) < len(paths)

    def include_skipped_jobs(self) -> None:
        """Also run the planned jobs whose outputs all exist, for a table that needs every input."""
        self._planned = [
            item.job if isinstance(item, JobOutcome) and item.reason == OUTPUT_EXISTS_REASON else item
            for item in self._planned
        ]

    @property
    def has_directory_input(self) -> bool:
        return not self.options.stack and any(path != STDIO_PATH and path.is_dir() for path in self.inputs)

    @cached_property
    def _spool_directory(self) -> Path:
        """The temporary directory for seekable copies of standard input and output."""
        return Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="imgsvd-")))

    def _should_skip_output(self, path: Path, data: bytes) -> bool:
        """Return whether to preserve the existing file at the reserved `path` instead of writing `data`."""
        if path not in self._skipped:
            return False
        if path == self._primary_path and path.read_bytes() != data:
            raise outputs.make_stale_output_error(path, "was made from other inputs or options")
        self.terminal.print_notes(f"{path} exists and is skipped")
        return True

    def _find_inputs(self, extensions: Collection[str], excluded: Path | None) -> list[BatchInput]:
        if STDIO_PATH not in self.inputs:
            found = find_inputs(self.inputs, extensions, excluded, self._ignored)
            return [merge_into_stack(self.inputs, found)] if self.options.stack else found
        if self.options.stack:
            raise click.UsageError("--stack requires files, got - (standard input); omit --stack")
        copy = self._spool_directory / "stdin"
        copy_stdin(copy)
        self.settings = replace(self.settings, stdin_path=copy)
        paths = [copy if path == STDIO_PATH else path for path in self.inputs]
        found = find_inputs(paths, extensions, excluded, self._ignored)
        return [item._replace(file=str(STDIO_PATH)) if item.file == str(copy) else item for item in found]

    def _check_destination(self, destination: Destination, output_count: int) -> None:
        if destination.file is not None and output_count > 1:
            raise click.UsageError(f"cannot write {output_count} outputs to one file; pass a directory to -o")
        if destination == DEFAULT_DESTINATION and self.has_directory_input:
            raise click.UsageError("an input directory requires an output directory; add -o DIRECTORY")
