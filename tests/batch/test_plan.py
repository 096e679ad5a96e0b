import os
import subprocess
import sys
from pathlib import Path

import pytest

from imgsvd.batch import outputs
from imgsvd.batch.inputs import find_inputs
from imgsvd.batch.job import BatchSettings, Job
from imgsvd.batch.outputs import OutputPathRegistry
from imgsvd.batch.plan import Destination, OutputNaming, plan_job
from imgsvd.utils.atomic import write_bytes

RANK_5 = OutputNaming((".r5",), (".png",))


def plan_stems(*inputs, out=None, naming=RANK_5, **options):
    """Return the output stems of each input, or its status and reason if planning skips or fails it."""
    settings, destination = BatchSettings(**options), Destination.parse_option(out)
    sources = find_inputs([Path(item) for item in inputs], {".png"}, destination.directory)
    registry = OutputPathRegistry(sources, settings)
    jobs = [plan_job(source, settings, registry, naming, destination) for source in sources]
    return [item.output_stems if isinstance(item, Job) else f"{item.status}: {item.reason}" for item in jobs]


def test_parse_option_returns_file_only_for_known_extension(png_factory):
    png_factory("directory.png/a.png")
    assert Destination.parse_option("x.PNG") == Destination(file=Path("x.PNG"))
    for out in ("results", "run.1", "x.png/", "directory.png"):
        assert Destination.parse_option(out) == Destination(directory=Path(out))


def test_plan_job_keeps_full_input_name(png_factory):
    png_factory("in/a.jpg", "in/a.png")
    assert plan_stems("in/a.jpg", "in/a.png") == [{0: "in/a.jpg.r5"}, {0: "in/a.png.r5"}]
    assert plan_stems("in/a.jpg", out="out") == [{0: "out/a.jpg.r5"}]


def test_plan_job_requires_overwrite_or_skip_for_existing_output(png_factory):
    png_factory("a.png", "a.png.r5.png")
    assert plan_stems("a.png")[0].startswith("failed: a.png.r5.png exists")
    assert plan_stems("a.png", overwrite=True) == [{0: "a.png.r5"}]
    assert plan_stems("a.png", skip_existing=True) == ["skipped: its output exists"]


def test_skip_existing_plans_only_missing_outputs(png_factory):
    png_factory("a.png", "a.png.r5.tif")
    naming = OutputNaming((".r5", ".r9"), (".png", ".tif"))
    assert plan_stems("a.png", naming=naming, skip_existing=True) == [{1: "a.png.r9"}]


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("option", ["overwrite", "skip_existing"])
def test_plan_job_rejects_output_linked_to_input(png_factory, link, option):
    png_factory("a.png")
    link("a.png", "alias.png")
    for out in ("a.png", "alias.png"):
        (result,) = plan_stems("a.png", out=out, **{option: True})
        assert result.startswith("failed")
        assert "input" in result


def test_plan_job_rejects_output_that_is_another_input(png_factory):
    png_factory("a.png", "a.png.r5.png")
    first, second = plan_stems("a.png", "a.png.r5.png", overwrite=True)
    assert "is an input" in first
    assert second == {0: "a.png.r5.png.r5"}


def test_skip_existing_ignores_earlier_outputs_as_inputs(png_factory):
    png_factory("in/a.png", "in/a.png.r5.png", "in/b.png")
    assert plan_stems("in", out="in", skip_existing=True) == [
        "skipped: its output exists",
        "skipped: it is the output of another input",
        {0: "in/b.png.r5"},
    ]


def test_overwrite_replaces_earlier_outputs_in_input_directory(png_factory):
    png_factory("in/a.png", "in/a.png.r5.png")
    assert plan_stems("in", out="in", overwrite=True) == [
        {0: "in/a.png.r5"},
        "skipped: it is the output of another input",
    ]


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(b"text"), "is not an image"),
        (lambda path: os.utime(path, (1e9, 1e9)), "older than its input"),
    ],
)
def test_skip_existing_rejects_invalid_or_stale_output(png_factory, corrupt, reason):
    png_factory("a.png", "a.png.r5.png")
    corrupt(Path("a.png.r5.png"))
    (result,) = plan_stems("a.png", skip_existing=True)
    assert result.startswith("failed")
    assert reason in result
    assert "--overwrite" in result


def test_plan_job_identifies_inputs_without_inode_numbers(png_factory, monkeypatch):
    png_factory("a.png", "b.png", "a.png.r5.png")
    Path("b.png.r5.png").symlink_to("b.png")
    stat = os.stat

    def stat_without_inode(*args, **options):
        status = stat(*args, **options)
        return os.stat_result((status.st_mode, 0, *status[2:]), {"st_mtime_ns": status.st_mtime_ns})

    monkeypatch.setattr(os, "stat", stat_without_inode)
    first, second = plan_stems("a.png", "b.png", overwrite=True)
    assert first == {0: "a.png.r5"}
    assert "is an input" in second


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid so long a path")
def test_plan_job_makes_linear_lstat_calls_on_deep_tree(png_factory, monkeypatch):
    levels = ["in" + "/d" * depth for depth in range(1100)]
    for level in levels:
        png_factory(f"{level}/x.png")
    lstat_calls, lstat = [], os.lstat
    with monkeypatch.context() as patch:
        patch.setattr(os, "lstat", lambda *args, **options: lstat_calls.append(1) or lstat(*args, **options))
        jobs = plan_stems("in", out="out")
    write_bytes(deepest := jobs[0][0], b"result")
    subprocess.run(["rm", "-r", "in", "out"], check=True)  # pytest's cleanup would exceed the recursion limit
    assert deepest == "out" + "/d" * 1099 + "/x.png.r5"
    assert len(jobs) == len(levels)
    assert len(lstat_calls) < 10 * len(levels)


def test_plan_job_rejects_collision_through_linked_directory(png_factory):
    png_factory("in/a/x.png", "in/b/x.png", "out/a/keep.txt")
    Path("out/b").symlink_to("a")
    first, second = plan_stems("in", out="out", overwrite=True)
    assert first == {0: "out/a/x.png.r5"}
    assert "two outputs" in second


@pytest.mark.parametrize("names", [("A.png", "a.png"), ("e\u0301.png", "\u00e9.png")])
def test_plan_job_rejects_collision_on_case_insensitive_file_system(png_factory, monkeypatch, names):
    png_factory(*(f"in/{name}" for name in names))
    if len(list(Path("in").iterdir())) < 2:
        pytest.skip("this file system cannot store both names")
    assert plan_stems("in", out="out") == [{0: f"out/{name}.r5"} for name in names]
    monkeypatch.setattr(outputs, "_is_case_insensitive", lambda directory: True)
    assert "two outputs" in plan_stems("in", out="out", overwrite=True)[1]
