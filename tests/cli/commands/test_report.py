import csv
import json
import re
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from imgsvd import measure
from imgsvd.report import comparison
from imgsvd.report.labels import CENTERED_NOTE


@pytest.fixture(autouse=True)
def photo_file(cli, photo):
    Image.fromarray(photo[::6, ::6]).save("cat.png")


@pytest.fixture(autouse=True)
def pages_without_plots(monkeypatch):
    monkeypatch.setattr("imgsvd.plotting.plots.render_plot_url", lambda draw: "data:,")


def read_csv(name):
    with Path(name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_report_csv_and_json_match_library(cli):
    expected = [asdict(row) for row in measure("cat.png", ranks=[2, 9], compare=True)]
    assert (
        cli("report", "cat.png", "--rank", "2,9", "--compare", "-o", "t.json", "--json").records == expected
    )
    assert json.loads(Path("t.json").read_text()) == expected
    cli("report", "cat.png", "--rank", "2,9", "--compare", "-o", "t.csv")
    csv_values = {"None": "", "False": "false"}
    assert read_csv("t.csv") == [
        {key: csv_values.get(str(value), str(value)) for key, value in row.items()} for row in expected
    ]


def test_report_json_is_valid_at_full_rank(cli):
    cli("report", "cat.png", "--rank", "50", "-o", "t.json")
    assert json.loads(Path("t.json").read_text(), parse_constant=pytest.fail)[-1]["psnr"] == "Infinity"


@pytest.mark.parametrize("scale", [1, 1.23456e-120])
def test_report_table_fits_80_columns(cli, photo, scale):
    name = "[red]" + "long" * 30 + ".npy"
    np.save(name, np.stack([photo[::6, ::6] * scale] * 2))
    result = cli("report", name, "--axes", "fhwc", "--energy", "0.9,0.9999999", "--center", "--compare")
    assert result.exit_code == 0
    assert result.stdout.startswith("[red]long")
    assert CENTERED_NOTE in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


def test_report_prints_exact_bounds_of_diagonal_matrix(cli):
    np.save("diagonal.npy", np.diag([3.0, 2, 1]))
    lines = [line.split() for line in cli("report", "diagonal.npy", "--rank", "1").stdout.splitlines()]
    assert ["1", "64.2%", "2.236", "2.236", "2", "2"] in lines


def test_report_isolates_bad_file_and_escapes_formula(cli):
    Path("cat.png").rename("=1+1.png")
    Path("broken.png").write_text("not an image")
    assert cli("report", "=1+1.png", "broken.png", "--rank", "2", "-o", "t.csv").exit_code == 1
    assert [row["file"] for row in read_csv("t.csv")] == ["'=1+1.png"] * 4


def test_report_writes_slider_for_image_and_overview_for_directory(cli, tmp_path):
    cli("report", tmp_path / "cat.png", "--rank", "2", "-o", "one.html")
    cli("report", tmp_path, "--rank", "2", "-o", "all.html")
    single, overview = (Path(name).read_text(encoding="utf-8") for name in ("one.html", "all.html"))
    assert 'type="range"' in single
    assert 'type="range"' not in overview
    for page in (single, overview):
        assert all(part in page for part in ("cat.png", 'class="ssim"', 'class="jpeg_bytes"'))
        assert str(tmp_path.parent) not in page


def test_report_skips_existing_plots_and_writes_full_table(cli):
    args = "report", "cat.png", "--rank", "2,9", "--plots", "plots", "--format", "svg"
    cli(*args)
    assert sorted(path.name for path in Path("plots").iterdir()) == [
        f"cat.png.{kind}.svg" for kind in ("bounds", "sizes", "spectrum")
    ]
    assert cli(*args).exit_code == 1
    assert cli(*args, "--skip-existing", "-o", "t.csv").exit_code == 0
    assert len(read_csv("t.csv")) == 8


@pytest.mark.parametrize("args", [["-o", "t.xlsx"], ["-o", "t.png"], ["--format", "pdf"], ["--linear"]])
def test_report_rejects_unsupported_output(cli, args):
    assert cli("report", "cat.png", *args).exit_code == 2


def test_report_writes_csv_to_stdout(cli):
    lines = cli("report", "cat.png", "--rank", "2", "-o", "-").stdout.splitlines()
    assert [float(row["max_error"]) for row in csv.DictReader(lines)] == [
        row.max_error for row in measure("cat.png", ranks=[2])
    ]


def test_report_overview_shows_error_without_parent_directory(cli, tmp_path):
    np.save("gaps.npy", np.array([[1, np.nan], [2, 3]]))
    assert cli("report", tmp_path, "--rank", "2", "-o", "all.html").exit_code == 1
    page = Path("all.html").read_text(encoding="utf-8")
    assert re.search(r"<b>gaps.npy</b>: [^<]*missing", page)
    assert str(tmp_path.parent) not in page


def test_report_treats_stack_as_one_image(cli, photo):
    Path("frames").mkdir()
    for number in range(2):
        Image.fromarray(photo[number::9, ::9]).save(f"frames/{number}.png")
    cli("report", "frames", "--stack", "--rank", "2", "-o", "stack.html")
    assert "frame 1</option>" in Path("stack.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("args", "estimates"),
    [
        (["-o", "p.html"], True),
        (["-o", "p.html", "--compare"], False),
        (["-o", "t.csv", "--plots", "plots"], False),
    ],
)
def test_report_marks_estimates_only_on_page_of_large_image(cli, monkeypatch, args, estimates):
    monkeypatch.setattr("imgsvd.plotting.style.render_figure", lambda figure, extension: b"figure")
    monkeypatch.setattr(comparison, "LARGE_PIXEL_COUNT", 1000)
    result = cli("report", "cat.png", "--rank", "2", *args)
    assert result.exit_code == 0
    assert ("≈" in result.stdout) == ("--compare measures it" in result.stderr) == estimates


def test_report_does_not_round_energy_or_ssim_to_1(cli, rng):
    pixels = 1e8 + np.add.outer(np.arange(20), np.arange(20)) + rng.normal(0, 0.001, (20, 20))
    np.save("a.npy", pixels)
    inexact, exact = (cli("report", "a.npy", "--compare", "--rank", rank).stdout.split() for rank in (2, 20))
    assert {">99.999%", "0.9999"} <= set(inexact)
    assert "100%" in exact
