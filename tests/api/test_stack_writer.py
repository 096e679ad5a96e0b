import os
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import imgsvd
from imgsvd import ImgsvdError, ImgsvdWarning, StackWriter, codec
from imgsvd.codec import appender

MOVIE = np.random.default_rng(0).normal(1000, 30, (7, 12, 10)).astype("u2")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "live.isvd"


def write_frames(path, frames, flush_interval=1000, axes="TYX", **options):
    with StackWriter(path, axes=axes, **options) as writer:
        for count, frame in enumerate(frames, 1):
            writer.append(frame)
            if count % flush_interval == 0:
                writer.flush()
    return imgsvd.read(path)


@pytest.mark.parametrize("flush_interval", [1, 5])
@pytest.mark.parametrize("target", [{}, {"max_error": 4}, {"rmse": 4}])
def test_stack_writer_meets_target_at_any_flush_interval(path, target, flush_interval):
    picture = write_frames(path, MOVIE, flush_interval, chunks=(3, 12, 10), attrs={"a": 1}, **target)
    errors = picture.pixels - MOVIE.astype(float)
    assert (picture.axes, picture.dtype, picture.attrs) == ("TYX", MOVIE.dtype, {"a": 1})
    assert (
        np.sqrt(np.mean(errors**2)) <= 4
        if "rmse" in target
        else abs(errors).max() == target.get("max_error", 0)
    )


def test_stack_writer_appends_masked_volumes_and_copies_them(path):
    volumes = np.ma.masked_greater(MOVIE[:6].reshape(3, 2, 12, 10), 1040)

    def iter_reused_buffer():
        buffer = volumes[0].copy()
        for volume in volumes:
            buffer[...] = volume
            yield buffer

    picture = write_frames(path, iter_reused_buffer(), axes="TZYX", chunks=(5, 6, 10))
    assert np.array_equal(picture.pixels, volumes.data)
    assert np.array_equal(picture.mask, volumes.mask)


def test_stack_writer_stores_noise_bound_of_first_noisy_frames(path, rng):
    frames = np.concatenate([np.zeros((1, 48, 48)), rng.normal(0, 10, (3, 48, 48))]).astype("f4")
    with pytest.warns(ImgsvdWarning, match="no noise"):
        picture = write_frames(path, frames, 1, max_error=0.5, error_unit="noise")
    (bound,) = codec.verify_bytes(path.read_bytes()).target.compute_absolute_bounds()["max_error"]
    assert 4 < abs(picture.pixels - frames).max() <= bound < 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 999}, "size needs the whole stack"),
        ({"rank": 2}, "rank needs the whole stack"),
        ({"max_error": 0.1, "error_unit": "range"}, "'range' needs the whole stack"),
        ({"psnr": 40}, "use rmse"),
        ({"durations": [1]}, "no option durations"),
        ({"axes": "YXT"}, "must start with T, Z or F"),
        ({"spacing": {"Z": (1, "um")}}, "spacing names the axis Z"),
    ],
)
def test_stack_writer_rejects_option_and_leaves_no_file(path, options, message):
    with pytest.raises(ImgsvdError, match=message):
        write_frames(path, MOVIE, **options)
    assert not path.exists()


def test_mismatched_frame_and_exception_keep_frames(path):
    with pytest.raises(KeyboardInterrupt), StackWriter(path, axes="TYX") as writer:  # noqa: PT012
        writer.append(MOVIE[0])
        for frame in MOVIE[0, 1:], MOVIE[0].astype("f4"), MOVIE:
            with pytest.raises(ImgsvdError, match="shape"):
                writer.append(frame)
        writer.append(MOVIE[1])
        raise KeyboardInterrupt
    assert np.array_equal(imgsvd.read(path), MOVIE[:2])
    with pytest.raises(ImgsvdError, match="closed"):
        writer.append(MOVIE[0])


def test_interrupt_between_chunks_keeps_each_frame_once(path, monkeypatch):
    update_header, calls = appender.update_header, []

    def interrupt_second_chunk(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return update_header(*arguments)

    monkeypatch.setattr(appender, "update_header", interrupt_second_chunk)
    with pytest.raises(KeyboardInterrupt):
        write_frames(path, MOVIE, 2, chunks=(2, 6, 10))
    assert np.array_equal(imgsvd.read(path), MOVIE[:2])


def test_existing_file_is_replaced_only_on_request_and_by_frames(path):
    path.write_bytes(b"previous")
    with pytest.raises(ImgsvdError, match="the file exists"):
        StackWriter(path, axes="TYX")
    with pytest.raises(ImgsvdError, match="no frame was appended"):
        write_frames(path, [], overwrite=True)
    assert path.read_bytes() == b"previous"
    assert np.array_equal(write_frames(path, MOVIE, overwrite=True), MOVIE)


@pytest.mark.filterwarnings("ignore::imgsvd.ImgsvdWarning")
def test_flushed_frames_are_readable_while_file_grows(path):
    with StackWriter(path, axes="TYX") as writer:
        writer.append(MOVIE[0])
        writer.flush()
        lazy = imgsvd.open(path, recover=True)
        writer.append(MOVIE[1])
    assert np.array_equal(lazy, MOVIE[:1])


KILLED_SCRIPT = """
import os, signal, sys, numpy as np, imgsvd
writer = imgsvd.StackWriter(sys.argv[1], axes="TYX")
for index in range(5):
    writer.append(np.full((4, 4), index, "u1"))
    if index < 3:
        writer.flush()
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_flushed_frames_survive_sigkill(path):
    assert (
        subprocess.run([sys.executable, "-c", KILLED_SCRIPT, path], check=False).returncode == -signal.SIGKILL
    )
    with pytest.raises(ImgsvdError, match=r"unfinished.*recover=True"):
        imgsvd.open(path)
    with pytest.warns(ImgsvdWarning, match="ends after 3 frames"), imgsvd.open(path, recover=True) as lazy:
        assert lazy[:, 0, 0].tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore::imgsvd.ImgsvdWarning")
def test_full_disk_keeps_written_frames_and_flush_resumes(path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with StackWriter(path, axes="TYX") as writer:
        writer.append(MOVIE[0])
        writer.flush()
        writer.append(MOVIE[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 50, limits[1]))
        try:
            with pytest.raises(ImgsvdError, match=r"live\.isvd: file too large"):
                writer.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert np.array_equal(imgsvd.open(path, recover=True), MOVIE[:1])
        writer.append(MOVIE[2])
    assert np.array_equal(imgsvd.read(path), MOVIE[:3])


def test_memory_does_not_grow_with_frame_count(path):
    frame = np.zeros((128, 128), "u2")
    with StackWriter(path, axes="TYX", chunks=(8, 128, 128), effort="fast") as writer:
        for _ in range(9):  # the first group fills the codec's caches
            writer.append(frame)
        tracemalloc.start()
        for _ in range(64):
            writer.append(frame)
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert size < 16 * frame.nbytes
