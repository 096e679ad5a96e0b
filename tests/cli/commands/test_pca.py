import csv
import json
from pathlib import Path

import numpy as np
import pytest
import rasterio

import imgsvd


@pytest.fixture
def frames(photo_crop, rng):
    """Twelve noisy views of one scene, of which the fourth is upside down."""
    frames = (photo_crop[..., 1] + rng.normal(0, 4, (12, 60, 80))).clip(0, 255).astype(np.uint8)
    frames[3] = frames[3, ::-1]
    return frames


@pytest.fixture
def input_directory(frames):
    for index, frame in enumerate(frames):
        imgsvd.write(f"=in/{'ab'[index // 6]}/{index:02}.png", frame)
    return "=in"


@pytest.fixture
def skip_rendering(monkeypatch):
    """Build the figures but do not render them, for tests of the other outputs."""
    monkeypatch.setattr("imgsvd.plotting.style.render_figure", lambda figure, extension: b"figure")


def read_table(name):
    with Path(f"out/{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_pca_writes_consistent_figures_scores_and_model(cli, input_directory, frames):
    result = cli("pca", input_directory, "-o", "out", "--rank", "2", "-j", "1")
    assert result.exit_code == 0
    figures = {f"{name}.png" for name in ("eigenimages", "variance", "scatter", "pairs", "unusual")}
    assert {path.name for path in Path("out").iterdir()} == {"model.npz", "scores.csv", *figures}
    rows = read_table("scores")
    assert list(rows[0]) == ["file", "frame", "outlier_score", "pc1", "pc2"]
    assert (rows[0]["file"], rows[0]["frame"]) == ("'=in/a/00.png", "")
    expected = imgsvd.PCA.load("out/model.npz").transform(frames)
    np.testing.assert_allclose([[float(row["pc1"]), float(row["pc2"])] for row in rows], expected)
    np.testing.assert_allclose(
        [float(row["outlier_score"]) for row in rows], imgsvd.outlier_scores(frames, rank=2)
    )
    assert result.stdout.splitlines()[-3].endswith("=in/a/03.png")


def test_pca_skip_existing_completes_outputs_of_same_model_only(cli, input_directory):
    def run_pca(rank):
        return cli("pca", input_directory, "-o", "out", "-r", rank, "-f", "svg", "-j", "1", "--skip-existing")

    assert run_pca(1).exit_code == 0
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    assert b"<svg" in before[Path("out/scatter.svg")]
    assert "--overwrite" in run_pca(2).stderr
    Path("out/scores.csv").unlink()
    assert (run_pca(2).exit_code, Path("out/scores.csv").exists()) == (1, False)
    assert run_pca(1).exit_code == 0
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before
    Path("out/model.npz").unlink()
    assert run_pca(2).exit_code == 1


def test_pca_of_scene_writes_georeferenced_maps_and_named_spectra(cli, data):
    source = data / "science/sentinel2_nan.tif"
    assert cli("pca", source, "-o", "out", "-r", "2", "-f", "pdf").exit_code == 0
    with rasterio.open(source) as scene, rasterio.open("out/scores.tif") as maps:
        assert (maps.crs, maps.transform, maps.count) == (scene.crs, scene.transform, 2)
        pixels, scores, names = (
            scene.read().reshape(4, -1).T,
            maps.read().reshape(2, -1).T,
            scene.descriptions,
        )
    valid = np.isfinite(pixels).all(axis=1)
    expected = imgsvd.fit_pca(pixels[valid], rank=2)
    np.testing.assert_allclose(scores[valid], expected.transform(pixels[valid]), atol=0.01)
    assert np.isnan(scores[~valid]).all()
    spectra = read_table("components")
    assert tuple(row["name"] for row in spectra) == names
    np.testing.assert_allclose([float(row["pc1"]) for row in spectra], expected.components[0], atol=1e-6)
    assert Path("out/components.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.usefixtures("skip_rendering")
def test_pca_writes_row_per_frame_and_isolates_bad_file(cli, frames):
    imgsvd.write("stack.tif", imgsvd.Picture(frames, is_stack=True))
    Path("empty.png").touch()
    result = cli("pca", "stack.tif", "empty.png", "-o", "out", "--energy", "0.5", "--json", "-j", "1")
    (summary,) = (record for record in result.records if "most_unusual" in record)
    assert (result.exit_code, summary["rank"], summary["most_unusual"][0]["frame"]) == (1, 1, 3)
    assert [row["frame"] for row in read_table("scores")] == [str(index) for index in range(12)]


def test_pca_reports_mismatched_size_and_writes_nothing(cli, input_directory, frames):
    imgsvd.write("=in/narrow.png", frames[0, :, :50])
    result = cli("pca", input_directory, "-o", "out", "-j", "1")
    assert "narrow.png: it is 50×60 uint8, but =in/a/00.png is 80×60 uint8" in result.stderr
    assert (result.exit_code, Path("out").exists()) == (1, False)


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (("a.png", "--gray", "-o", "out"), 1, "at least 2 pictures"),
        (("=in", "-o", "out", "--observations", "pixels", "--max-samples", "9000"), 1, "57,600 samples"),
        (("=in", "-o", "out.csv"), 2, "pass a directory"),
        (("=in", "-o", "out", "-r", "2", "-e", "0.5"), 2, "not both"),
    ],
)
def test_pca_errors_name_cause(cli, input_directory, args, status, message):
    result = cli("pca", *args)
    assert result.exit_code == status
    assert message in result.stderr


@pytest.mark.usefixtures("skip_rendering")
def test_pca_prints_summary_as_first_json_line(cli, rng):
    np.save("s.npy", rng.random((6, 8, 9)))
    first, *outputs = map(
        json.loads, cli("pca", "s.npy", "--axes=tyx", "-o", "p", "--json").stdout.splitlines()
    )
    assert (first["pictures"], first["rank"], Path(outputs[0]["output"]).name) == (6, 5, "model.npz")


@pytest.mark.usefixtures("skip_rendering")
def test_pca_relative_error_bounds_unexplained_variance(cli, photo_crop):
    summary = cli("pca", "a.png", "--relative-error=0.05", "-o", "out", "--json").records[0]
    assert sum(summary["component_ratios"][:-1]) < 1 - 0.05**2 <= summary["explained_variance_ratio"]


@pytest.mark.parametrize("axes", ["YXC", "FYX"])
@pytest.mark.usefixtures("skip_rendering")
def test_pca_auto_rank_finds_planted_rank(cli, rng, axes):
    table = rng.normal(size=(256, 3)) @ rng.normal(size=(3, 30)) + rng.normal(0, 0.05, (256, 30))
    np.save("a.npy", table.reshape(16, 16, 30) if axes == "YXC" else table.T.reshape(30, 16, 16))
    assert cli("pca", "a.npy", "--axes", axes, "--rank=auto", "-o", "out", "--json").records[0]["rank"] == 3
    assert len(imgsvd.PCA.load("out/model.npz").components) == 3
