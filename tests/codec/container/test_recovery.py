import io
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest

import imgsvd
from imgsvd import ImgsvdError, ImgsvdWarning, Picture, codec
from imgsvd.codec.container import records
from imgsvd.codec.container.records import MARKER
from tests.codec.corruption import corrupt_file, try_recover

pytestmark = pytest.mark.filterwarnings("ignore::imgsvd.ImgsvdWarning")

GOLDEN_DIRECTORY = Path(__file__).parents[2] / "golden"
MOVIE = np.random.default_rng(0).integers(0, 256, (10, 4, 6), "u1")
ATTRS = {"times": list(range(400))}


@pytest.fixture(scope="module")
def data():
    """`MOVIE` in groups of 4, 4 and 2 frames, each of two tiles."""
    metadata = {"nodata": 3, "attrs": ATTRS, "dpi": (9, 9), "durations": range(10)}
    return imgsvd.encode(Picture(MOVIE, axes="TYX", **metadata), chunks=(4, 2, 6))


def find_record_offsets(data):
    return list(records.ContainerFile(io.BytesIO(data)).iter_marker_offsets())


def recover_movie(data):
    """Open `data` with `recover`, and verify that its frames are either those of `MOVIE` or lost."""
    lazy = imgsvd.open(io.BytesIO(data), recover=True)
    intact = np.setdiff1d(range(len(lazy)), lazy.lost_frames)
    assert np.array_equal(lazy[intact], MOVIE[intact])
    for frame in lazy.lost_frames[:1]:
        with pytest.raises(ImgsvdError, match="lost_frames"):
            lazy[frame]
    return lazy


def test_recover_of_intact_file_loses_nothing(data):
    with warnings.catch_warnings(action="error"):
        lazy = recover_movie(data)
    assert (lazy.shape, lazy.lost_frames, lazy.attrs) == (MOVIE.shape, [], ATTRS)


def test_truncated_file_ends_at_last_intact_frame(data, rng):
    offsets = find_record_offsets(data)
    for size in [*offsets[3:], *rng.integers(offsets[3], len(data), 25), len(data) - 1]:
        with pytest.raises(ImgsvdError, match="recover=True"):
            codec.decode(data[:size])
        with pytest.warns(ImgsvdWarning):
            lazy = recover_movie(data[:size])
        frame_count = 10 if size >= offsets[7] else 8 if size >= offsets[5] else 4
        assert (len(lazy), lazy.lost_frames, lazy.attrs) == (frame_count, [], ATTRS)
        assert lazy.durations == tuple(range(frame_count))
    with pytest.raises(ImgsvdError, match="no chunk can be recovered"):
        recover_movie(data[: offsets[2] - 1])


def test_flipped_bit_loses_only_frames_of_its_chunk(data, rng):
    offsets = find_record_offsets(data)
    framing = [start + step for start in offsets[::2] for step in (0, 4, 5, 9)]
    for offset in [*framing, *rng.integers(len(data), size=30), len(data) - 1]:
        damaged = bytearray(data)
        damaged[offset] ^= 1 << rng.integers(8)
        with pytest.raises(ImgsvdError, match="recover=True"):
            imgsvd.read(io.BytesIO(damaged))
        lazy, chunk = recover_movie(damaged), np.searchsorted(offsets, offset, "right") - 2
        expected = list(range(10))[chunk // 2 * 4 :][:4] if 0 <= chunk < 6 else []
        assert (len(lazy), lazy.lost_frames, lazy.dpi) == (10, expected, (9, 9))


def test_intact_tile_of_lost_frame_is_readable_after_deleted_bytes(data):
    offset = find_record_offsets(data)[3] + 20
    lazy = recover_movie(data[:offset] + data[offset + 7 :])
    assert lazy.lost_frames == [4, 5, 6, 7]
    assert np.array_equal(lazy[:, 2:], MOVIE[:, 2:])


def test_chunks_are_readable_without_header_and_directory(data):
    offsets = find_record_offsets(data)
    with pytest.warns(ImgsvdWarning, match="lost with it: attrs$"):
        assert recover_movie(data[40:]).attrs is None
    with pytest.warns(ImgsvdWarning, match="all metadata other than NoData"):
        lazy = recover_movie(data[offsets[2] : offsets[7]])
    assert (lazy.shape, lazy.axes, lazy.nodata, lazy.lost_frames) == (MOVIE.shape, "TYX", 3, [0, 1, 2, 3])


def test_large_metadata_is_stored_once(rng):
    profile = rng.bytes(20_000)
    assert len(imgsvd.encode(Picture(MOVIE, axes="TYX", icc_profile=profile), chunks=(4, 4, 6))) < 21_000


def test_recover_ignores_embedded_and_appended_files(data, monkeypatch):
    embedded = imgsvd.encode(~MOVIE, axes="TYX", chunks=(2, 4, 6))
    profile, compress = embedded, zlib.compress
    monkeypatch.setattr(zlib, "compress", lambda data, *_: compress(data, 0))  # as for incompressible data
    outer = imgsvd.encode(Picture(MOVIE, axes="TYX", icc_profile=profile), chunks=(4, 4, 6))
    assert outer.count(b"\x89SVD\0\3") == 7
    assert imgsvd.decode(outer).icc_profile == profile
    assert len(recover_movie(bytes(20) + outer[20:-30])) == 10
    assert len(recover_movie(data[: find_record_offsets(data)[3]] + embedded)) == 4
    with pytest.raises(ImgsvdError, match="no chunk"):
        recover_movie(b"\x89SVD\2" + embedded + bytes(9))


def test_scan_finds_markers_across_blocks_and_reads_linearly(data, monkeypatch):
    class CountingFile(io.BytesIO):
        read_count = 0

        def read(self, size):
            self.read_count += len(block := super().read(size))
            return block

    monkeypatch.setattr(records, "SCAN_BYTES", 37)
    file = CountingFile((MARKER + records.encode_length(10_000)) * 2000 + data)
    assert not codec.Decoder(file, recover=True).lost_ranges
    assert file.read_count < 4 * len(file.getvalue())


def test_truncated_hyperstack_keeps_its_axes():
    data = imgsvd.encode(MOVIE.reshape(2, 5, 4, 6), axes="TZYX", chunks=(4, 4, 6))
    lazy = imgsvd.open(io.BytesIO(data[: find_record_offsets(data)[3]]), recover=True)
    assert (lazy.shape, lazy.lost_frames) == ((2, 5, 4, 6), [8, 9])
    assert np.array_equal(lazy[1, :3], MOVIE[5:8])


def test_recover_reads_single_chunk_files(rng):
    assert len(recover_movie(b"\0" + imgsvd.encode(MOVIE, axes="TYX")[1:] + bytes(9))) == 10
    movie = rng.integers(0, 256, (5, 40, 40), "u1")
    assert np.array_equal(imgsvd.open(io.BytesIO(imgsvd.encode(movie)[:-20]), recover=True), movie)


def test_recover_lists_damaged_chunks_of_version_2():
    data = bytearray((GOLDEN_DIRECTORY / "v2" / "groups.lossless.isvd").read_bytes())
    data[9] ^= 1
    assert imgsvd.open(io.BytesIO(data), recover=True).lost_frames == list(range(550))


def test_recover_returns_or_rejects_corrupt_records_with_valid_checksums(data, rng):
    assert {try_recover(corrupt_file(data, rng)[:-1]) for _ in range(100)} == {"decoded", "rejected"}
