import io
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import imgsvd
from imgsvd import ImgsvdError, Picture, codec
from imgsvd.codec import decoder, pipeline
from imgsvd.codec.container import grid
from imgsvd.image.layout import Layout
from imgsvd.image.metadata import Metadata
from imgsvd.image.metrics import compute_quality
from imgsvd.image.stream import Stream
from tests.codec.corruption import join_records, split_records, split_version_2_file
from tests.golden.v2.make import make_movie

COUNTS = make_movie(40, 30, 50)


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks of 16 × 15 × 25 samples of `COUNTS`, chosen by the rule for large stacks."""
    monkeypatch.setattr(grid, "SMALL_STACK_SAMPLES", 0)
    monkeypatch.setattr(grid, "LARGE_STACK", grid.LARGE_STACK._replace(frames=16, samples=16 * 400))
    monkeypatch.setattr(pipeline, "BATCH_SAMPLES", 20_000)


@pytest.fixture
def decoded_chunks(monkeypatch):
    calls, decode = [], decoder.decode_chunk
    monkeypatch.setattr(decoder, "decode_chunk", lambda *arguments: calls.append(1) or decode(*arguments))
    return calls


@pytest.mark.parametrize(
    "picture",
    [
        Picture(np.zeros((9, 9, 4), "u1"), dpi=(72, 72)),
        Picture(np.zeros((2, 9, 9, 3), "u1"), is_stack=True, durations=(40, 40)),
        Picture(np.zeros((9, 9), "u2")),
    ],
)
def test_default_target_is_lossless(picture):
    assert codec.verify_bytes(imgsvd.encode(picture)).target == codec.Target(max_error=0)


@pytest.mark.parametrize("target", [{}, {"max_error": 9}, {"psnr": 45}, {"size": 4000}, {"energy": 0.9}])
def test_encode_preserves_axes_mask_and_metadata(target):
    pixels = np.moveaxis(make_movie(12, 14, 16).reshape(2, 2, 3, 14, 16), 3, 0)
    metadata = {
        "spacing": {"Z": (0.3, "µm"), "T": (2.5, "s")},
        "channel_names": ("DAPI", "GFP"),
        "georeferencing": {"ModelPixelScaleTag": (10.0, 10.0, 0.0)},
        "nodata": int(pixels[3, 0, 0, 0, 3]),
    }
    picture = Picture(pixels, axes="YTCZX", mask=pixels % 11 == 0, **metadata)
    data = imgsvd.encode(picture, **target)
    decoded, missing = imgsvd.decode(data), picture.missing
    assert (decoded.layout, decoded.get_set_fields()) == (picture.layout, picture.get_set_fields())
    assert np.array_equal(decoded.mask, picture.mask)
    assert np.array_equal(decoded.missing, missing)
    assert np.array_equal(decoded.pixels[missing], pixels[missing])
    assert codec.verify_bytes(data).missing_count == missing.sum()


def test_container_overhead_is_at_most_30_bytes(thumbnail):
    data = imgsvd.encode(thumbnail, psnr=34)
    assert len(data) - len(split_version_2_file(data)[1][0]) <= 30


@pytest.mark.parametrize("target", [{"max_error": 7}, {"rmse": 9}, {"psnr": 50, "max_error": 20}])
def test_encode_measured_reports_quality_over_all_chunks(small_chunks, target):
    picture = Picture(COUNTS, axes="TYX")
    encoded = codec.encode_measured(picture, **target)
    assert codec.verify_bytes(encoded.data).grid.chunk_counts == (3, 2, 2)
    assert encoded.quality == pytest.approx(compute_quality(picture, codec.decode(encoded.data)))
    assert encoded.quality.max_error <= target.get("max_error", np.inf)
    assert encoded.quality.rmse <= target.get("rmse", np.inf)
    assert encoded.quality.psnr >= target.get("psnr", 0)


def test_encode_measured_ignores_fully_transparent_chunks(small_chunks):
    alpha = np.zeros_like(COUNTS)
    alpha[:16] = 1
    picture = Picture(np.stack([COUNTS, alpha], -1), axes="TYXC", has_alpha=True)
    encoded = codec.encode_measured(picture, rmse=9)
    assert encoded.quality == pytest.approx(compute_quality(picture, codec.decode(encoded.data)))


def test_encode_reallocates_rmse_of_constant_chunks(small_chunks):
    picture = Picture(np.concatenate([COUNTS[:16], np.zeros((48, 30, 50), "u2")]), axes="TYX")
    assert 4.7 < codec.encode_measured(picture, rmse=5).quality.rmse <= 5


def test_stream_decodes_only_required_chunks_once(small_chunks, decoded_chunks):
    stream = codec.Decoder(io.BytesIO(imgsvd.encode(Picture(COUNTS, axes="TYX")))).stream
    assert np.array_equal(stream.read(slice(20, 30))[..., 0], COUNTS[20:30])
    assert len(decoded_chunks) == 4
    for frame in range(16, 40):
        assert np.array_equal(stream.read(slice(frame, frame + 1))[0, ..., 0], COUNTS[frame])
    assert len(decoded_chunks) == 8


def test_corrupt_chunk_is_reported_and_other_frames_are_readable(small_chunks):
    data = bytearray(imgsvd.encode(Picture(COUNTS, axes="TYX")))
    data[data.index(split_version_2_file(bytes(data))[1][5]) + 30] ^= 1
    for read in codec.decode, codec.verify_bytes:
        with pytest.raises(
            ImgsvdError, match=r"chunk 5 \(frames 16:32, rows 0:15, columns 25:50\) is damaged"
        ):
            read(data)
    stream = codec.Decoder(io.BytesIO(data)).stream
    for frames in slice(16), slice(32, 40):
        assert np.array_equal(stream.read(frames)[..., 0], COUNTS[frames])


@pytest.mark.parametrize("is_fast", [False, True])
@pytest.mark.parametrize("side", [1, 2, 8, 16])
def test_chunks_of_small_frames_stay_large_at_any_frame_count(side, is_fast):
    for frame_count in 2**21, 2**24 // side**2 + 1, 10**9:
        layout = Layout((frame_count, side, side), COUNTS.dtype, "TYX")
        assert np.prod(grid.choose_stack_chunk_shape(layout, 10**9, is_fast=is_fast)) >= 60_000


def test_decode_rejects_reordered_chunks():
    data = imgsvd.encode(np.repeat(np.uint16([3, 4]), 16)[:, None, None], axes="TYX", chunks=(16, 1, 1))
    header, first, second, directory = split_records(data)
    assert join_records([header, first, second, directory]) == data
    with pytest.raises(ImgsvdError, match="chunk 0"):
        codec.decode(join_records([header, second, first, directory]))


def test_write_stream_memory_is_independent_of_frame_count(small_chunks, monkeypatch):
    monkeypatch.setattr("imgsvd.image.stream.Stream.split_blocks", lambda self: [(slice(16), slice(30))])

    class NullWriter(io.RawIOBase):
        write = len

    def measure_peak_memory(frame_count):
        layout = Layout((frame_count, 30, 50), COUNTS.dtype, "TYX")
        stream = Stream(
            layout,
            Metadata(),
            lambda frames, rows: COUNTS[: frames.stop - frames.start, rows, :, None].copy(),
        )
        tracemalloc.start()
        codec.write_stream(NullWriter(), stream, codec.Target(max_error=99))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_memory(16)
    assert measure_peak_memory(160) < 1.5 * measure_peak_memory(16)


@pytest.mark.parametrize("shape", [(1, 1, 200_000), (1, 200_000, 1), (1, 1, 1, 200_000), (1000, 2, 100)])
def test_round_trip_memory_is_bounded_for_any_shape(shape):
    picture = Picture((np.arange(200_000, dtype="u4") // 3).reshape(shape), is_stack=True)
    imgsvd.encode(COUNTS[0])
    tracemalloc.start()
    assert (
        np.abs(imgsvd.decode(imgsvd.encode(picture, max_error=2)).pixels - picture.pixels.astype(int)).max()
        <= 2
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 60e6


@pytest.mark.parametrize(
    "shape", [(4000, 512, 512, 1), (1, 9000, 9000, 224), (50, 4096, 4096, 3), (9, 1, 10**8, 1)]
)
def test_chunks_and_slabs_are_bounded_for_any_stack(shape):
    layout = Layout(shape, np.dtype("u2"), "FYXC")
    chunks = replace(
        codec.Header(layout=layout), chunk_shape=grid.choose_stack_chunk_shape(layout, 2**40)
    ).grid
    assert 2**19 < np.prod(chunks.chunk_shape) * shape[3] <= 2**21
    assert (
        np.prod(grid.get_box_shape(next(chunks.iter_slabs(2 * shape[3])))) * 2 * shape[3] <= grid.SLAB_BYTES
    )


@pytest.mark.parametrize("target", [{"max_error": 9}, {"quality": 80}])
def test_max_samples_shortens_chunks_and_rejects_only_larger_frames(target):
    stream, file = (
        Stream.from_picture(Picture((make_movie(7, 20, 20) >> 4).astype("u1"), axes="TYX")),
        io.BytesIO(),
    )
    codec.write_stream(file, stream, codec.Target(**target), max_samples=1000)
    assert codec.Decoder(io.BytesIO(file.getvalue()), max_samples=1000).stream.load().shape == (7, 20, 20)
    with pytest.raises(ImgsvdError, match="400 samples"):
        codec.write_stream(file, stream, codec.Target(**target), max_samples=399)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "target", [{"rmse": 8e307}, {"max_error": 8e307}, {"max_error": 5e306, "rmse": 1e306}]
)
def test_encode_stores_floats_near_overflow_exactly(rng, target):
    values = rng.uniform(0, 1.6e308, (2, 17))
    data = imgsvd.encode(Picture(values, nodata=values[0, 0]), **target)
    assert np.array_equal(imgsvd.decode(data).pixels, values)


def test_long_stack_is_split_in_time_before_tiling():
    assert grid.choose_stack_chunk_shape(Layout((300, 120, 160), np.dtype("u2"), "TYX"), 2**40) == (
        150,
        120,
        160,
    )


def test_strips_of_large_image_share_rmse_and_keep_size(photo, monkeypatch):
    image = np.vstack([photo[:128, :256, 1], np.linspace(0, 255, 128 * 256).reshape(128, 256).astype("u1")])
    whole_size = len(imgsvd.encode(image, rmse=3))
    monkeypatch.setattr(grid, "STRIP_SAMPLES", image.size // 2)
    data = imgsvd.encode(image, rmse=3)
    assert codec.verify_bytes(data).grid.chunk_count == 2
    assert 2.9 < imgsvd.compare_images(image, imgsvd.decode(data)).rmse <= 3
    assert len(data) < whole_size + 400  # the records and the second payload's header


def test_photograph_chunks_of_a_very_wide_image_keep_all_rows():
    layout = Layout((8, 5_000_000), np.dtype("u2"), "YX", False)
    assert grid.choose_photograph_chunk_shape(layout, 10**9, is_perceptual=False) == (1, 8, 2_500_000)


def test_one_frame_of_fast_stack_needs_at_most_an_eighth_of_the_chunks(decoded_chunks):
    data = imgsvd.encode(np.zeros((256, 256, 256), "u2"), axes="TYX", max_error=5, effort="fast")
    assert not imgsvd.open(io.BytesIO(data))[100].any()
    assert 0 < len(decoded_chunks) <= codec.verify_bytes(data).grid.chunk_count / 8


def test_bytes_per_frame_do_not_grow_with_the_count_of_tiny_frames(rng):
    frames = rng.poisson(100, (600_000, 2, 2)).astype("u2")
    short, long = (imgsvd.encode(frames[:n], axes="TYX", max_error=3, effort="fast") for n in (60_000, None))
    assert len(long) < 1.05 * 10 * len(short)
    assert np.abs(imgsvd.decode(long).pixels - frames.astype(int)).max() <= 3


@pytest.mark.parametrize("effort", ["normal", "fast"])
def test_rmse_of_image_above_max_samples_is_streamed(photo, monkeypatch, effort):
    image = photo[:256, :256, 1] * np.uint16(16)
    monkeypatch.setattr(grid, "STRIP_SAMPLES", image.size // 2)
    monkeypatch.setattr(grid, "SMALL_STACK_SAMPLES", 0)
    monkeypatch.setattr(grid, "LARGE_STACK", grid.LARGE_STACK._replace(samples=image.size // 2))
    stream, target = Stream.from_picture(Picture(image)), codec.Target(rmse=40, effort=effort)
    codec.write_stream(file := io.BytesIO(), stream, target, max_samples=image.size // 2)
    assert imgsvd.compare_images(image, imgsvd.decode(file.getvalue())).rmse <= 40
