import numpy as np
import pytest

import imgsvd
from imgsvd import ImgsvdError, Picture, read
from imgsvd.image.stream import Stream
from imgsvd.pca import separation
from imgsvd.pca.separation import BackgroundSeparator, separate_background

T = np.linspace(0, 1, 80)[:, None, None]
X = np.linspace(0, 1, 91)
ILLUMINATIONS = {
    "constant": (1 + 0 * T, 1),
    "blackout": (np.where(abs(T - 0.5) < 0.02, 0, 0.8 + 0.2 * np.sin(9 * T)), 1),
    "rotating": (0.8 + 0.15 * np.sin(9 * T) + 0.3 * (X - 0.5) * np.cos(5 * T), 2),
    "spotlight": (0.8 + 0.3 * (T > 0.6) * np.exp(-((X - 0.3) ** 2) / 0.02), 2),
}


@pytest.fixture
def video_factory(thumbnail, rng):
    """A factory of true backgrounds and noisy videos with one moving and one temporarily static object."""

    def make_video(illumination, sigma=2):
        background = thumbnail[..., 1] * illumination
        video = background.copy()
        for index, frame in enumerate(video):
            frame[10:30, index : index + 14] = 240
        video[10:30, 40:55, 60:75] = 15
        return background, np.clip(video + rng.normal(0, sigma, video.shape), 0, 255).round().astype(np.uint8)

    return make_video


def make_stack(pixels, **options):
    return Picture(pixels, is_stack=True, **options)


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


@pytest.mark.parametrize(
    ("name", "sigma"), [*((name, 2) for name in ILLUMINATIONS), ("constant", 0), ("rotating", 0)]
)
def test_separate_tracks_illumination_and_excludes_moving_objects(video_factory, name, sigma):
    truth, video = video_factory(ILLUMINATIONS[name][0], sigma)
    background, foreground = separate_background(make_stack(video))
    assert compute_rms(background.pixels - truth) < 1
    assert np.array_equal(background.pixels + foreground.pixels, video)
    assert (
        not sigma
        or BackgroundSeparator(Stream.from_picture(make_stack(video)), None).rank == ILLUMINATIONS[name][1]
    )


def test_separate_fits_frames_outside_training_sample(video_factory, monkeypatch):
    monkeypatch.setattr(separation, "MAX_TRAINING_FRAMES", 30)
    truth, video = video_factory(ILLUMINATIONS["rotating"][0])
    assert compute_rms(separate_background(make_stack(video))[0].pixels - truth) < 1.2


def test_separate_ignores_missing_samples_and_constant_border(video_factory, rng):
    truth, video = video_factory(ILLUMINATIONS["rotating"][0])
    truth, video = (np.pad(array, ((0, 0), (0, 90), (0, 0))) for array in (truth, video.astype("f4")))
    video[rng.random(video.shape) < 0.1] = video[7] = video[:, 3] = -9999
    missing = video == -9999
    background, foreground = separate_background(make_stack(video, nodata=-9999))
    assert np.array_equal(background.missing, missing)
    assert np.array_equal(foreground.missing, missing)
    assert compute_rms((background.pixels - truth)[:, :60][~missing[:, :60]]) < 1


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_separate_is_invariant_to_scale(video_factory, unit):
    truth, video = video_factory(ILLUMINATIONS["rotating"][0])
    assert compute_rms(separate_background(make_stack(video * unit))[0].pixels / unit - truth) < 1


def test_separate_fits_each_hyperstack_plane_independently(video_factory):
    truth, video = (
        np.stack([array, array[:, ::-1]]) for array in video_factory(ILLUMINATIONS["constant"][0])
    )
    for axes, order in (("ZTYX", (0, 1, 2, 3)), ("TZYX", (1, 0, 2, 3))):
        parts = separate_background(
            Picture(video.transpose(order), axes=axes, spacing={"Z": (2, "um")}), rank=1
        )
        assert compute_rms(parts[0].pixels - truth.transpose(order)) < 1
        assert [(part.axes, part.spacing["Z"].step) for part in parts] == [(axes, 2)] * 2


@pytest.mark.parametrize("value", [0, 7])
def test_separate_returns_static_video_as_background_with_alpha(value):
    video = np.full((3, 2, 2, 4), value, np.uint8)
    background, foreground = separate_background(make_stack(video), rank=5)
    assert np.array_equal(background.pixels, video)
    assert np.array_equal(foreground.pixels, np.zeros((3, 2, 2, 3)))


def test_separate_removes_standing_person_from_escalator_video(data):
    video = read(data / "stacks/escalator.avi", gray=True)
    floor = np.s_[:12, 52:64, 26:36]  # a woman in black stands here
    assert video.pixels[floor].min() < 30
    assert separate_background(video)[0].pixels[floor].min() > 150


@pytest.mark.parametrize(
    ("shape", "rank", "message"), [((2, 5, 5), None, "3 frames"), ((4, 5, 5), 0, "rank")]
)
def test_separate_rejects_invalid_input(shape, rank, message):
    with pytest.raises(ImgsvdError, match=message):
        separate_background(make_stack(np.zeros(shape)), rank=rank)


def test_separate_is_robust_to_undeclared_fill_value(thumbnail, rng):
    truth = (thumbnail[:40, :48, 0] * np.linspace(0.5, 1, 40)[:, None, None]).astype("f4")
    movie = truth + rng.normal(0, 3, truth.shape).astype("f4")
    movie[3, 5, 5] = -3.4e38
    assert np.std(imgsvd.separate(movie)[0].pixels - truth) < 0.7
    scores = imgsvd.outlier_scores(movie)
    assert np.isfinite(scores).all()
    assert scores.argmax() == 3


@pytest.mark.parametrize(("offset", "rank"), [(-300, 1), (1e7, None)])
def test_separate_is_invariant_to_offset(video_factory, offset, rank):
    truth, video = (array[::2] for array in video_factory(1 - 0.4 * T))
    expected, actual = (
        separate_background(make_stack(video + float(shift)), rank=rank)[0].pixels - shift
        for shift in (0, offset)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert compute_rms(actual - truth) < 1


@pytest.mark.parametrize(("sigma", "rank"), [(0, None), (0, 1), (2, None), (2, 1)])
def test_separate_keeps_static_points_of_a_flat_scene_in_the_background(rng, sigma, rank):
    truth = np.where(rng.random((24, 30)) < 0.01, 200.0, 0)
    video = truth + rng.normal(0, sigma, (30, 24, 30))
    video[range(30), 5:15, range(30)] = 90
    assert compute_rms(separate_background(make_stack(video), rank=rank)[0].pixels - truth) < 0.6
