from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

from imgsvd import contact_sheet, encode, plot_layers, read
from imgsvd.plotting.style import render_figure
from imgsvd.report.thumbnails import TileLimits


@pytest.fixture(autouse=True)
def photo_file(cli, photo):
    Path("in").mkdir()
    Image.fromarray(photo[::6, ::6]).save("in/cat.png")


def test_sheet_is_written_next_to_input_and_matches_library(cli):
    result = cli("sheet", "in/cat.png", "--rank", "2,99", "--residuals", "--zoom", "9,9", "--json")
    sheet = Path("in/cat.png.sheet.png").read_bytes()
    assert sheet == render_figure(
        contact_sheet("in/cat.png", ranks=[2, 99], residuals=True, zoom=(9, 9)), ".png"
    )
    assert [(record["ranks"], record["output_bytes"]) for record in result.records] == [
        ([[2] * 3, [50] * 3], len(sheet))
    ]
    assert "rank 99 is lowered to 50" in result.stderr


def test_sheet_writes_one_file_per_input_to_directory(cli):
    assert cli("sheet", "in", "--rank", "2", "-o", "out", "--format", "pdf").exit_code == 0
    assert Path("out/cat.png.sheet.pdf").read_bytes().startswith(b"%PDF")


def test_combined_sheet_has_row_per_input_and_isolates_bad_file(cli, photo, tmp_path):
    Image.fromarray(photo[::9, ::12, 0]).save("in/$x$.png")
    Path("in/broken.png").write_text("not an image")
    result = cli("sheet", tmp_path / "in", "--rank", "2", "-o", "all.svg")
    svg = Path("all.svg").read_text(encoding="utf-8")
    assert (result.exit_code, result.stderr.count("error:")) == (1, 1)
    assert "<!-- $x$.png -->" in svg
    assert "<!-- cat.png -->" in svg
    assert tmp_path.name not in svg


@pytest.mark.parametrize("name", ["ranks.gif", "ranks.webp"])
def test_sheet_animation_has_frame_per_rank(cli, monkeypatch, name):
    monkeypatch.setattr("imgsvd.plotting.sheet_rows.ANIMATION_TILE_LIMITS", TileLimits(76 * 50, 76, 50))
    assert cli("sheet", "in/cat.png", "--rank", "1,4,50", "-o", name).exit_code == 0
    with Image.open(name) as animation:
        frames = [np.asarray(frame.convert("RGB"), int) for frame in ImageSequence.Iterator(animation)]
        assert animation.info["loop"] == 0
    distances = [np.abs(frame - frames[-1]).mean() for frame in frames]
    assert len(frames) == 3
    assert distances[0] > distances[1] > 0


def test_sheet_preserves_existing_file(cli):
    Image.new("L", (4, 4)).save("old.png")
    old = Path("old.png").read_bytes()
    assert cli("sheet", "in/cat.png", "-o", "old.png").exit_code == 1
    assert cli("sheet", "in/cat.png", "-o", "old.png", "--skip-existing").exit_code == 0
    assert Path("old.png").read_bytes() == old


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["--zoom", "5"], 2, "X,Y"),
        (["--zoom", "500,5"], 1, "76 × 50"),
        (["--rank", "2", "--quality", "80"], 2, "got both"),
        (["--layers", "--energy", "0.9"], 2, "selected by rank"),
        (["--quality", "0"], 2, "quality"),
        (["-o", "sheet.jpg"], 2, "cannot write .jpg"),
    ],
)
def test_sheet_invalid_options_name_cause(cli, args, status, message):
    result = cli("sheet", "in/cat.png", *args)
    assert result.exit_code == status
    assert message in result.stderr


def test_sheet_rejects_too_many_rows_before_reading(cli):
    for number in range(50):
        Path(f"in/{number}.png").touch()
    assert cli("sheet", "in", "-o", "all.png").stderr.startswith(
        "error: a sheet holds 1 to 50 pictures, got 51"
    )


def test_sheet_accepts_target_lists_and_records_errors(cli):
    (record,) = cli("sheet", "in/cat.png", "--psnr", "30,35", "--psnr", "40", "--json").records
    assert record["isvd_bytes"] == [len(encode(read("in/cat.png"), psnr=psnr)) for psnr in (30, 35, 40)]
    assert record["max_error"][0] > record["max_error"][-1] > record["rmse"][-1]


def test_sheet_layers_on_stdout_match_library(cli):
    result = cli("sheet", "in/cat.png", "--layers", "--rank", "2", "--no-title", "--no-footer", "-o", "-")
    expected = plot_layers("in/cat.png", ranks=[2], title=False, footer=False)
    assert result.stdout_bytes == render_figure(expected, ".png")
