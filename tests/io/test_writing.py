import io
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageCms

import imgsvd
import imgsvd.io
from imgsvd import ImgsvdError, Picture

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
ALL_DTYPES = ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    """A function that writes an image and reads the file."""
    directory = tmp_path_factory.mktemp("written")

    def write_and_read(picture, extension, **options):
        imgsvd.write(path := directory / f"a{extension}", picture, overwrite=True, **options)
        return imgsvd.read(path)

    return write_and_read


@st.composite
def generate_picture(draw, dtypes, channels, frames=(1, 2, 3, 4)):
    shape = tuple(draw(st.sampled_from(choices)) for choices in (frames, range(1, 6), range(1, 6), channels))
    pixels = draw(arrays(draw(st.sampled_from(dtypes)), shape))
    return Picture(pixels, is_stack=True, has_alpha=shape[-1] in (2, 4))


def assert_same_pixels(picture, other):
    np.testing.assert_array_equal(picture.frames, other.frames, strict=True)
    assert picture.has_alpha == other.has_alpha


@given(generate_picture(["u1", "u2"], (1, 2, 3, 4)))
def test_png_round_trip_is_lossless(round_trip, picture):
    assert_same_pixels(round_trip(picture, ".png"), picture)


@given(generate_picture(ALL_DTYPES, range(1, 8)), st.booleans())
def test_tiff_round_trip_is_lossless_and_distinguishes_alpha_from_bands(round_trip, picture, has_alpha):
    picture = replace(picture, has_alpha=has_alpha and picture.frames.shape[-1] > 1)
    assert_same_pixels(round_trip(picture, ".tif"), picture)


@given(generate_picture(["u1"], (3, 4)))
def test_webp_round_trip_is_lossless(round_trip, picture):
    picture.frames[0, 0, 0, -1] = 7  # libwebp omits a fully opaque alpha channel
    assert_same_pixels(round_trip(picture, ".webp"), picture)


@pytest.mark.parametrize(
    ("extension", "dtypes"), [(".bmp", ["u1"]), (".pnm", ["u1", "u2"]), (".pfm", ["f4"])]
)
@given(data=st.data())
def test_uncompressed_round_trip_is_lossless(round_trip, extension, dtypes, data):
    picture = data.draw(generate_picture(dtypes, (1, 3), frames=(1,)))
    assert_same_pixels(round_trip(picture, extension), picture)


@given(generate_picture(["u1"], (1, 3, 4)))
def test_gif_round_trip_is_lossless_for_few_colors(round_trip, picture):
    visible = np.ones(picture.frames.shape[:3], bool)
    if picture.has_alpha:
        visible = picture.alpha > 0
        picture.alpha[visible] = 255
    restored = round_trip(picture, ".gif")
    assert restored.frames.shape == picture.frames.shape
    assert np.array_equal(restored.frames[visible], picture.frames[visible])
    assert np.array_equal(restored.alpha, picture.alpha)


@pytest.mark.parametrize(("extension", "rmse"), [(".jpg", 2.5), (".avif", 1), (".gif", 4)])
def test_lossy_round_trip_has_bounded_rmse(round_trip, photo, extension, rmse):
    assert extension in imgsvd.io.LOSSY_EXTENSIONS
    assert np.sqrt(np.mean((round_trip(photo, extension).pixels - photo.astype(float)) ** 2)) < rmse


@pytest.mark.parametrize("channels", [2, 4])
def test_avif_round_trip_preserves_alpha(round_trip, rng, channels):
    picture = Picture(rng.integers(0, 256, (20, 30, channels), np.uint8))
    assert np.array_equal(round_trip(picture, ".avif").alpha, picture.alpha)


@pytest.mark.parametrize("shape", [(5000, 1), (1, 5000), (300, 300, 3)])
def test_png_round_trip_preserves_noise_of_any_shape(round_trip, rng, shape):
    noise = rng.integers(0, 65536, shape, np.uint16)
    assert np.array_equal(round_trip(noise, ".png"), noise)


@pytest.mark.parametrize("extension", [".png", ".tif", ".webp", ".bmp", ".ppm", ".npy"])
def test_write_accepts_strided_pixels(round_trip, photo, extension):
    view = photo[:40:2, 60::-3, ::-1].swapaxes(0, 1)
    assert np.array_equal(round_trip(view, extension), view)


@pytest.mark.parametrize("loop", [0, 1, 3])
@pytest.mark.parametrize("extension", [".png", ".gif", ".webp", ".tif", ".avif"])
def test_round_trip_preserves_timing_and_duplicate_frames(round_trip, extension, loop):
    frames = np.repeat(np.uint8([10, 10, 200, 200]), 6 * 5 * 3).reshape(4, 6, 5, 3)
    picture = Picture(frames, is_stack=True, durations=(40, 1230, 20, 70_000), loop=loop)
    restored = round_trip(picture, extension)
    assert np.array_equal(restored, frames)
    assert restored.durations == picture.durations
    assert restored.loop == (None if extension == ".avif" else loop)


@pytest.mark.parametrize("extension", [".png", ".gif", ".webp"])
def test_pillow_reads_written_animation(photo, extension):
    frames = np.stack([photo[:30, start : start + 40] & 0xE0 for start in (0, 100, 200)])
    image = Image.open(io.BytesIO(imgsvd.io.to_bytes(Picture(frames, is_stack=True), extension)))
    image.seek(2)
    assert np.array_equal(image.convert("RGB"), frames[2])
    assert (image.n_frames, image.info["duration"]) == (3, 100)


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("extension", [".png", ".tif", ".webp", ".avif", ".jpg"])
def test_write_stores_profile_always_and_exif_on_request(round_trip, photo, extension, frames):
    exif = Image.Exif()
    exif[271], exif[34853], exif[34665] = "Maker", {1: "N", 2: (52.0, 30.0, 0.0)}, {34855: 400}
    stack = np.stack([photo[:20, :30]] * (1 if extension == ".jpg" else frames))
    picture = Picture(stack, is_stack=True, icc_profile=SRGB, exif=exif.tobytes())
    assert b"Maker" not in imgsvd.io.to_bytes(picture, extension)
    assert round_trip(picture, extension).exif is None
    restored, restored_exif = round_trip(picture, extension, keep_exif=True), Image.Exif()
    restored_exif.load(restored.exif)
    assert (restored_exif[271], restored_exif.get_ifd(34853)[2][0], restored_exif.get_ifd(34665)[34855]) == (
        "Maker",
        52,
        400,
    )
    assert (restored.icc_profile, restored.frames.shape) == (SRGB, stack.shape)


@pytest.mark.parametrize("dpi", [None, (300, 150)])
@pytest.mark.parametrize("extension", [".png", ".tif", ".jpg", ".bmp"])
def test_round_trip_preserves_dpi_or_its_absence(round_trip, photo, extension, dpi):
    assert round_trip(Picture(photo[:9, :9], dpi=dpi), extension).dpi == dpi


def test_png_round_trip_preserves_cicp(round_trip):
    assert round_trip(Picture(np.zeros((2, 2, 3), "u2"), cicp=(9, 16, 0, 1)), ".png").cicp == (9, 16, 0, 1)


def test_write_accepts_srgb_profile_in_format_without_profiles(round_trip, photo):
    assert np.array_equal(round_trip(Picture(photo, icc_profile=SRGB), ".bmp"), photo)


@pytest.mark.parametrize(
    ("picture", "extension", "message"),
    [
        (Picture(np.zeros((2, 2), "u2")), ".jpg", r"16-bit.*write \.png"),
        (Picture(np.zeros((2, 2), "f4")), ".png", r"float32; write \.tif"),
        (Picture(np.zeros((2, 2, 4), "u1")), ".jpg", r"alpha; write \.png"),
        (Picture(np.ones((2, 2, 4), "u1")), ".gif", r"partly transparent.*write \.png"),
        (Picture(np.zeros((2, 2, 5), "u1")), ".png", r"5 color channels; write \.tif"),
        (Picture(np.zeros((2, 2, 4), "u1"), has_alpha=False), ".png", r"4 color channels; write \.tif"),
        (Picture(np.zeros((2, 2, 2), "u1"), is_stack=True), ".jpg", r"2 frames; write \.tif"),
        (Picture(np.zeros((2, 2), "u2"), cicp=(9, 16, 0, 1)), ".tif", r"color space.*write \.png"),
        (Picture(np.zeros((1, 20000), "u1")), ".webp", r"16383 per dimension\); write \.png"),
        (Picture(np.zeros((2, 2), "u1")), ".heic", r"cannot write \.heic files; use one of .*\.png"),
        (Picture(np.zeros((2, 2), "u1")), "", "no extension"),
    ],
)
def test_write_rejects_unsupported_feature_and_suggests_format(tmp_path, picture, extension, message):
    with pytest.raises(ImgsvdError, match=message):
        imgsvd.write(tmp_path / f"a{extension}", picture)
    assert not list(tmp_path.iterdir())


def test_choose_default_extension_prefers_png():
    stack = Picture(np.zeros((2, 3, 3), "u1"), is_stack=True)
    assert imgsvd.io.choose_default_extension(Picture(np.zeros((2, 2, 4), "u2"), has_alpha=True)) == ".png"
    assert imgsvd.io.choose_default_extension(replace(stack, durations=(10, 10))) == ".png"
    assert imgsvd.io.choose_default_extension(stack) == ".tif"
    assert imgsvd.io.choose_default_extension(Picture(np.zeros((2, 2), "i2"))) == ".tif"


@pytest.mark.parametrize("extension", [".png", ".tif", ".npy"])
def test_to_bytes_equals_written_file(tmp_path, photo, extension):
    imgsvd.write(path := tmp_path / f"a{extension}", photo)
    assert path.read_bytes() == imgsvd.io.to_bytes(Picture(photo), extension)


@pytest.mark.parametrize("extension", [".jpg", ".webp", ".avif"])
def test_lower_quality_gives_smaller_file_and_larger_error(thumbnail, extension):
    files = [imgsvd.io.to_bytes(Picture(thumbnail), extension, quality=quality) for quality in (30, 80, None)]
    errors = [np.abs(imgsvd.read(io.BytesIO(data)).pixels - thumbnail.astype(int)).mean() for data in files]
    assert len(files[0]) < len(files[1]) < len(files[2])
    assert errors[0] > errors[1] > errors[2]


@pytest.mark.parametrize("extension", [".png", ".webp", ".bmp", ".ppm", ".gif", ".jpg", ".avif"])
def test_to_bytes_is_independent_of_axis_order(thumbnail, extension):
    planes = Picture(thumbnail.transpose(2, 1, 0).copy(), axes="CXY")
    assert imgsvd.io.to_bytes(planes, extension) == imgsvd.io.to_bytes(Picture(thumbnail), extension)
