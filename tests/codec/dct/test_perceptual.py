import numpy as np
import pytest
from PIL import Image, ImageDraw
from ssimulacra2 import compute_ssimulacra2

import imgsvd
from imgsvd.codec import dct
from imgsvd.codec.dct import bitstream, xyb
from imgsvd.image.metrics import compute_errors


def encode_pixels(pixels, quality=85):
    data, decoded = dct.encode_to_quality(np.atleast_3d(pixels)[np.newaxis], quality)
    return data, decoded.reshape(pixels.shape)


@pytest.fixture
def score(tmp_path):
    def compute_score(*pair):
        paths = [tmp_path / "original.ppm", tmp_path / "decoded.ppm"]
        for pixels, path in zip(pair, paths, strict=True):
            Image.fromarray(pixels).save(path)
        return compute_ssimulacra2(*paths)

    return compute_score


@pytest.mark.parametrize("name", ["astronaut", "camera", "coffee"])
def test_encode_default_quality_scores_80_to_90(samples, score, name):
    pixels = imgsvd.read(samples / f"{name}.png").pixels
    assert 82 < score(pixels, imgsvd.decode(imgsvd.encode(pixels, quality=85)).pixels) < 88


@pytest.mark.parametrize("quality", [50, 70, 90])
def test_encode_to_quality_tracks_ssimulacra2(photo, score, quality):
    assert score(photo, encode_pixels(photo, quality)[1]) == pytest.approx(quality, abs=(100 - quality) / 5)


def test_encode_to_quality_scores_80_to_90_on_a_blurry_image(photo, score):
    blurry = np.asarray(Image.fromarray(photo[80:180, 140:290]).resize((450, 300), Image.Resampling.BICUBIC))
    assert 80 < score(blurry, encode_pixels(blurry)[1]) < 90


def test_encode_to_quality_is_smaller_than_avif_with_a_lower_score(photo, score, tmp_path):
    path = tmp_path / "peer.avif"
    Image.fromarray(photo).save(path, quality=78, subsampling="4:4:4", speed=6)
    avif_score = score(photo, np.asarray(Image.open(path)))
    data, decoded = encode_pixels(photo, avif_score + 0.5)
    assert score(photo, decoded) > avif_score
    assert len(data) < path.stat().st_size


def test_encode_to_quality_size_increases_and_error_decreases_with_quality(thumbnail):
    results = [encode_pixels(thumbnail, quality) for quality in (1, 30, 60, 85, 99)]
    assert (np.diff([len(data) for data, _ in results]) > 0).all()
    assert (
        np.diff([compute_errors(thumbnail[None], decoded[None]).rmse for _, decoded in results]) < 0
    ).all()


def test_srgb_conversion_round_trips_all_colors(rng):
    corners = 255 * np.array(list(np.ndindex(2, 2, 2)))
    for pixels in np.vstack([corners, rng.integers(0, 256, (50_000, 3))]), np.arange(256)[:, np.newaxis]:
        assert np.abs(xyb.convert_to_srgb(xyb.convert_from_srgb(pixels).T) - pixels).max() < 0.1


@pytest.mark.parametrize("color", [(0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 0, 255), (12, 200, 77)])
def test_encode_to_quality_reproduces_a_constant_color_exactly(color):
    flat = np.full((40, 70, 3), color, np.uint8)
    assert np.array_equal(encode_pixels(flat, 1)[1], flat)


def test_encode_to_quality_keeps_gray_rgb_pixels_gray(photo):
    decoded = encode_pixels(photo[..., [1, 1, 1]])[1]
    assert np.ptp(decoded, axis=-1).max() <= 1
    assert np.ptp(decoded, axis=-1).mean() < 0.02


def test_encode_to_quality_adds_no_banding_to_a_gradient():
    y, x = np.mgrid[:200, :300]
    sky = np.rint(np.dstack([20 + y / 9, 25 + y / 8 + x / 50, 50 + y / 4])).astype(np.uint8)
    decoded = encode_pixels(sky)[1].astype(int)
    assert np.abs(decoded - sky).max() <= 2
    assert np.abs(np.diff(decoded, axis=0)).max() <= 1


def test_encode_to_quality_preserves_the_contrast_of_a_thin_line():
    sky = np.full((200, 300, 3), (150, 180, 220), np.uint8)
    columns = np.arange(300)
    line_index = 40 + columns // 3, columns
    sky[line_index] -= 40
    assert np.mean(180.0 - encode_pixels(sky)[1][line_index][:, 1]) > 0.8 * 40


def test_encode_to_quality_limits_error_on_saturated_text(photo):
    image = Image.fromarray(photo)
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 159, 31), "blue")
    draw.text((4, 10), "Small red text on a blue ground", "red")
    pixels = np.asarray(image)
    assert compute_errors(pixels[None, :32, :160], encode_pixels(pixels)[1][None, :32, :160]).rmse < 8


def test_encode_to_quality_uses_coarser_steps_in_textured_regions(rng):
    pixels = np.full((64, 128), 128, np.uint8)
    pixels[:, 64:] = rng.integers(60, 200, (64, 64))
    (group,) = bitstream.read_model(memoryview(encode_pixels(pixels)[0]), (1, 64, 128, 1)).groups
    masking = group.layers[0].steps.masking
    assert masking[:, 9:].min() > masking[:, :7].max()


def test_encode_to_quality_groups_only_similar_frames(photo):
    still, unrelated = (
        [photo[:96, :96]] * 16,
        [photo[100:196, left : left + 96] for left in range(0, 320, 20)],
    )
    color = np.array(still + unrelated)
    groups = bitstream.read_model(memoryview(dct.encode_to_quality(color, 85)[0]), color.shape).groups
    assert [len(group.means) // 3 for group in groups] == [16] + [1] * 16


def test_encode_to_quality_spends_few_bytes_on_hidden_pixels(photo, rng):
    color, visible = photo[np.newaxis, :128, :256].copy(), np.ones((1, 128, 256), bool)
    color[:, :, 128:], visible[:, :, 128:] = rng.integers(0, 256, (128, 128, 3)), False
    assert len(dct.encode_to_quality(color, 85, visible)[0]) < 1.25 * len(encode_pixels(photo[:128, :128])[0])
