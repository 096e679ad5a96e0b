"""`imgsvd verify`."""

from dataclasses import asdict
from functools import partial
from typing import NamedTuple

import click

from imgsvd.batch.job import Job
from imgsvd.cli.batch import Batch
from imgsvd.cli.command import define_batch_command
from imgsvd.cli.images import iter_isvd_headers, list_rank_notes
from imgsvd.cli.options import RankOptions, add_rank_options
from imgsvd.cli.terminal import format_text_table
from imgsvd.linalg.bounds import BoundCheck, BoundChecks
from imgsvd.linalg.tolerance import Solver
from imgsvd.lowrank.sweep import RankSweep, collect_bound_checks, list_channel_labels
from imgsvd.report.methods import format_bound_ratio
from imgsvd.report.tables import TableRow

TABLE_HEADER = ("rank", "channel", "Frobenius", "bound", "ratio", "2-norm", "bound", "ratio", "")
ISVD_NOTE = (
    "this checks the SVD of the decoded pixels, not their error against the original; "
    "for that, run imgsvd compare ORIGINAL FILE"
)


class ChannelVerification(NamedTuple):
    """The Frobenius and spectral norm checks of one channel at one rank."""

    frame: int | None
    channel: str
    rank: int
    checks: BoundChecks

    @property
    def is_within_tolerance(self) -> bool:
        return all(check.is_satisfied for check in self.checks)


@define_batch_command()
@add_rank_options
@click.option(
    "--solver",
    type=click.Choice(["auto", "exact"]),
    default="auto",
    show_default=True,
    help="The solver to verify: auto, as used by the other commands, or exact (LAPACK).",
)
def run_verify(batch: Batch, ranks: RankOptions, solver: Solver) -> None:
    """Check the errors against their Eckart-Young bounds.

    For each channel and rank, the error is measured on the actual residual, and the bound is computed
    independently of the solver's iteration. The exit status is 1 if they differ by more than the solver's
    tolerance: for auto, 1e-4 in the Frobenius norm and 1e-2 in the 2-norm; for exact, 1e-9.

    \b
    Examples:
      imgsvd verify photo.png --rank 5,20,80
      imgsvd verify photos/ --energy 0.99 --center --solver exact
    """
    batch.plan_inputs()
    for job, results in batch.iter_results(partial(verify_file, ranks, solver)):
        records = [_make_record(job, result, ranks.center, solver) for result in results]
        title = f"{job.file}: errors and Eckart-Young bounds, {solver} solver{', centered' * ranks.center}"
        rows = list(map(_format_cells, results))
        batch.print_records(records, title, *format_text_table(TABLE_HEADER, rows))
        _print_conclusion(batch, job, results)


def verify_file(ranks: RankOptions, solver: Solver, job: Job) -> list[ChannelVerification]:
    picture = job.read_input()
    picture.check_complete()
    sweep = RankSweep(picture, **asdict(ranks), solver=solver)
    labels = list_channel_labels(picture)
    results = [
        ChannelVerification(frame, channel, rank, checks)
        for step, step_checks in zip(sweep.steps, collect_bound_checks(sweep), strict=True)
        for (frame, channel), rank, checks in zip(labels, step.ranks, step_checks, strict=True)
    ]
    job.notes += list_rank_notes(job, sweep)
    if any(iter_isvd_headers(job)):
        job.add_note(ISVD_NOTE)
    return results


def _print_conclusion(batch: Batch, job: Job, results: list[ChannelVerification]) -> None:
    passed = [check.is_satisfied for result in results for check in result.checks]
    if all(passed):
        batch.print_records([], f"all {len(passed)} errors are within tolerance of their bounds")
    else:
        batch.mark_failed(job, f"{passed.count(False)} of {len(passed)} errors are out of tolerance")


def _compute_ratio(check: BoundCheck) -> float | None:
    """Return error / bound for `check`, or None if the bound is within rounding error of zero."""
    return float(check.error / check.bound) if check.bound > check.tolerance else None


def _make_record(job: Job, result: ChannelVerification, centered: bool, solver: Solver) -> TableRow:
    record: dict[str, object] = {
        "file": job.file,
        "status": "done" if result.is_within_tolerance else "failed",
        "frame": result.frame,
        "channel": result.channel,
        "rank": result.rank,
        "centered": centered,
        "solver": solver,
    }
    for norm, check in result.checks._asdict().items():
        values = {"error": check.error, "bound": check.bound, "ratio": _compute_ratio(check)}
        record |= {f"{norm}_{name}": value for name, value in values.items()}
    return record | {"ok": result.is_within_tolerance}


def _format_cells(result: ChannelVerification) -> list[str]:
    cells = [str(result.rank), result.channel if result.frame is None else f"{result.frame}:{result.channel}"]
    for check in result.checks:
        ratio = _compute_ratio(check)
        cells += map(_format_cell_number, (check.error, check.bound))
        cells.append("-" if ratio is None else format_bound_ratio(ratio))
    return [*cells, "ok" if result.is_within_tolerance else "FAIL"]


def _format_cell_number(value: float) -> str:
    """Format `value` in at most eight characters, so that the table fits in 80 columns."""
    return f"{value:#.6g}".rstrip(".") if 0.1 <= value < 999_999 else f"{value:.3g}"
