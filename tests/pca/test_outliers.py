import numpy as np
import pytest
from PIL import Image
from scipy import sparse
from scipy.ndimage import gaussian_filter

from imgsvd import ImgsvdError, Picture, outlier_scores, read


def find_top_indices(scores, count):
    return set(np.argsort(-scores)[:count].tolist())


@pytest.mark.parametrize(
    ("options", "is_black"),
    [({}, True), ({"photons": 1.5}, False), ({"brightness": 10}, True), ({"bleaching": 0.7}, False)],
)
def test_outlier_scores_detects_flipped_blank_and_shifted_frames(recording, options, is_black):
    frames = recording(**options)[0]
    frames[60] = frames[60, ::-1]
    frames[150] = 0 if is_black else frames[150].mean()
    frames[270] = np.roll(frames[270], 3, axis=int(is_black))
    assert find_top_indices(outlier_scores(frames), 5) >= {60, 150, 270}


@pytest.mark.parametrize("original", [149, 30])
def test_outlier_scores_ranks_duplicate_frame_and_flash_highest(recording, original):
    frames = recording()[0]
    frames[150], frames[270] = frames[original], frames[270] * 1.2
    scores = outlier_scores(frames)
    assert find_top_indices(scores, 3) == {original, 150, 270}
    assert scores[[150, 270]].min() > 6


def test_outlier_scores_detects_flash_and_duplicate_in_real_recording(data):
    frames = read(data / "stacks/two_photon_movie.tif").pixels.copy()
    frames[100], frames[300] = frames[99], frames[300] * 1.2
    assert find_top_indices(outlier_scores(frames), 3) == {99, 100, 300}


def test_outlier_scores_does_not_treat_wide_table_as_images(rng):
    table = rng.normal(size=(80, 3)) @ rng.normal(size=(3, 400)) + rng.normal(size=(80, 400))
    table[5], table[9] = table.mean(axis=0), table[8]
    scores = outlier_scores(table)
    assert scores.max() < 4
    np.testing.assert_allclose(outlier_scores(rng.permutation(table, axis=1)), scores, atol=1e-3)


def test_outlier_scores_ignores_missing_samples(recording, rng):
    frames = recording(frames=100, side=72)[0]
    frames[40] = frames[40, ::-1]
    frames[:, :8] = frames[7, 30:50] = frames[rng.random(frames.shape) < 0.05] = 0
    scores = outlier_scores(Picture(frames, is_stack=True, nodata=0))
    assert scores.argmax() == 40
    assert scores[7] < 4


@pytest.mark.parametrize("shift", [(0, 3), (-3, 0)])
def test_outlier_scores_detects_shift_of_smooth_low_contrast_scene(rng, shift):
    scene = gaussian_filter(rng.normal(size=(40, 48)), 5, mode="wrap")
    frames = 0.4 * scene / scene.std() + rng.normal(size=(300, 40, 48))
    frames[77] = np.roll(frames[77], shift, (0, 1))
    assert 77 in find_top_indices(outlier_scores(frames), 3)


@pytest.mark.parametrize("start", [87, 100])
def test_outlier_scores_detects_consecutive_similar_outliers(recording, start):
    frames, run = recording()[0], np.arange(start, start + 6)
    frames[run] = frames[run, ::-1]
    assert find_top_indices(outlier_scores(Picture(frames, is_stack=True)), 6) == set(run)


@pytest.mark.parametrize("rank", [None, 120])
def test_outlier_scores_detects_flipped_face_even_at_high_rank(data, rank):
    faces = np.stack([Image.open(path) for path in sorted((data / "stacks/orl_faces").rglob("*.pgm"))])
    faces[20] = faces[20, ::-1]
    assert outlier_scores(faces, rank=rank).argmax() == 20


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("rank", [None, 3, 1000])
@pytest.mark.parametrize("columns", [20, 400])
def test_outlier_scores_detects_rows_along_and_orthogonal_to_components(rng, columns, rank, noise):
    basis = rng.normal(size=(3, columns))
    table = rng.normal(size=(100, 3)) @ basis + noise * rng.normal(size=(100, columns))
    table[3] += 12 * basis[0]
    table[7] += rng.normal(size=columns)
    assert find_top_indices(outlier_scores(table, rank=rank), 2) == {3, 7}


def test_outlier_scores_separates_many_outliers_from_inliers(rng):
    table = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 50)) + rng.normal(0, 0.1, (200, 50))
    table[:30] += rng.normal(0, 0.5, (30, 50))
    scores = outlier_scores(table)
    assert find_top_indices(scores, 30) == set(range(30))
    assert scores[30:].max() < 4


def test_outlier_scores_matches_for_sparse_and_dense_input(rng):
    table = rng.poisson(0.3, (80, 12))
    np.testing.assert_allclose(outlier_scores(sparse.csr_array(table)), outlier_scores(table), atol=0.05)


@pytest.mark.parametrize("columns", [1, 300])
def test_outlier_scores_flags_only_differing_row_among_equal_rows(columns):
    table = np.full((12, columns), 9, np.uint8)
    assert not outlier_scores(table).any()
    table[4] = 10
    assert (outlier_scores(table) > 4).tolist() == [index == 4 for index in range(12)]


def test_outlier_scores_rejects_invalid_rank(rng):
    with pytest.raises(ImgsvdError, match="rank must be"):
        outlier_scores(rng.normal(size=(9, 3)), rank=0)


@pytest.mark.parametrize("shape", [(3, 8, 8), (4, 30, 30), (6, 16, 16), (30, 1, 1, 5)])
def test_outlier_scores_stays_low_for_few_or_tiny_noise_images(rng, shape):
    assert max(outlier_scores(rng.random(shape, np.float32) * 1e-30).max() for _ in range(10)) < 5
