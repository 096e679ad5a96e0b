"""Benchmark cubes, movies and volumes against SZ3, SPERR, zfp, Blosc2, JPEG XL, FFV1 and x264, on one thread.

Every file is decoded and its error is checked. Speeds are in megasamples per second of CPU time, the best of
interleaved runs. Arguments select data sets by name.
"""

import io
import sys
import time
from functools import partial

import av
import imagecodecs
import numpy as np
from common import DATA_DIRECTORY, compute_geometric_mean, print_header, print_row
from threadpoolctl import threadpool_limits

import imgsvd

# For each data set: its file name, its `read` options, and a tight and a loose error bound.
CUBES_AND_MOVIES = {
    "Jasper Ridge": ("jasper_ridge_cube.tif", {}, (20, 100)),
    "Indian Pines": ("indian_pines_145x145x200.npy", {"axes": "YXC"}, (50, 200)),
    "two-photon movie": ("two_photon_movie.tif", {}, (200, 600)),
    "escalator, gray": ("escalator.avi", {"gray": True}, (4, 16)),
}
VOLUMES = {"vorticity": ("vorticity_volume.tif", {}, (5e-7, 5e-6)), "stent": ("stent_ct.tif", {}, (30, 100))}
EFFORTS = ("normal", "fast")
RUN_COUNT, MAX_SECONDS = 5, 0.8  # a codec is not run again once its runs on an input have taken this long
SPERR_RATES = (0.1, 1.2)  # bits per sample
X264_RATE_FACTORS = (12, 24)


def load_stack(file_name, options):
    """Read a stack as (bands or frames, rows, columns), the layout that the peers expect."""
    frames = imgsvd.read(DATA_DIRECTORY / "stacks" / file_name, **options).frames
    return np.ascontiguousarray(np.moveaxis(frames, -1, 0).reshape(-1, *frames.shape[1:3]))


def compute_rmse(a, b):
    return float(np.sqrt(np.mean(np.square(a.astype(float) - b))))


def measure_codecs(stack, codecs):
    """Return (size, encoding speed, decoding speed) and the decoded stack for each (encode, decode) pair."""
    seconds, results = {name: [] for name in codecs}, {}
    for _ in range(RUN_COUNT):
        for name, (encode, decode) in codecs.items():
            if np.sum(seconds[name]) < MAX_SECONDS:
                start = time.process_time()
                data = encode()
                middle = time.process_time()
                decoded = decode(data)
                seconds[name].append((middle - start, time.process_time() - middle))
                speeds = stack.size / 1e6 / np.min(seconds[name], axis=0)
                results[name] = np.array([len(data), *speeds]), decoded
    return results


def build_imgsvd_codecs(stack, **target):
    picture = imgsvd.Picture(stack, is_stack=True)
    return {
        effort: (
            partial(imgsvd.encode, picture, effort=effort, **target),
            lambda data: imgsvd.decode(data).pixels,
        )
        for effort in EFFORTS
    }


def build_blosc2_codec(integers):
    encode = partial(
        imagecodecs.blosc2_encode, integers, 1, codec="zstd", typesize=integers.itemsize, numthreads=1
    )
    return encode, lambda data: np.frombuffer(
        imagecodecs.blosc2_decode(data, numthreads=1), integers.dtype
    ).reshape(integers.shape)


def build_bounded_codecs(stack, bound):
    """Return the codecs for `bound`. For integers the peers get 0.49 more, as their output can be rounded.

    The conversion to float32, and the rounding to multiples of a step for Blosc2, are not timed.
    """
    floats, bound_for_peers = stack.astype("f4"), bound + 0.49 * (stack.dtype.kind != "f")
    step = 2 * bound_for_peers
    encode_blosc2, decode_blosc2 = build_blosc2_codec(np.rint(floats / step).astype("i2"))
    return build_imgsvd_codecs(stack, max_error=bound) | {
        "SZ3": (
            partial(imagecodecs.sz3_encode, floats, mode="abs", abs=bound_for_peers),
            partial(imagecodecs.sz3_decode, shape=stack.shape, dtype="f4"),
        ),
        "SPERR": (
            partial(imagecodecs.sperr_encode, floats, level=bound_for_peers, mode="pwe"),
            imagecodecs.sperr_decode,
        ),
        "zfp": (
            partial(
                imagecodecs.zfp_encode, floats, bound_for_peers, mode=imagecodecs.ZFP.MODE.FIXED_ACCURACY
            ),
            imagecodecs.zfp_decode,
        ),
        "Blosc2": (encode_blosc2, lambda data: decode_blosc2(data) * np.float32(step)),
    }


def encode_video(stack, codec_name, **options):
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        stream = container.add_stream(codec_name, 25, options | {"threads": "1"})
        stream.cctx.height, stream.cctx.width, stream.cctx.pix_fmt = *stack.shape[1:], "gray"
        for frame in stack:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray")))
        container.mux(stream.encode())
    return file.getvalue()


def decode_video(data):
    """Return the first plane of each frame, without a conversion of its range."""
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].cctx.thread_count = 1
        planes = [frame.planes[0] for frame in container.decode(video=0)]
    return np.array([np.frombuffer(p, "u1").reshape(p.height, p.line_size)[:, : p.width] for p in planes])


def build_lossless_codecs(stack):
    codecs = build_imgsvd_codecs(stack) | {"Blosc2": build_blosc2_codec(stack)}
    if stack.dtype == np.uint16:
        rows = stack.reshape(-1, stack.shape[2])
        codecs["JPEG XL"] = (
            partial(imagecodecs.jpegxl_encode, rows, lossless=True, effort=3, numthreads=1),
            lambda data: imagecodecs.jpegxl_decode(data, numthreads=1).reshape(stack.shape),
        )
    if stack.dtype == np.uint8:
        codecs["FFV1"] = partial(encode_video, stack, "ffv1", coder="1", context="1"), decode_video
        codecs["x264"] = partial(encode_video, stack, "libx264", qp="0"), decode_video
    return codecs


def print_results(name, setting, stack, results):
    for codec_name, ((size, *speeds), decoded) in results.items():
        errors = np.abs(decoded - stack.astype(float)).max(), compute_rmse(stack, decoded)
        cells = f"{8 * size / stack.size:.3f}", *(f"{value:.3g}" for value in (*speeds, *errors))
        print_row(name, setting, codec_name, *cells)


def compare_at_rmse(name, setting, stack, peer_name, peer_codec):
    """Print the peer's result, and those of both efforts at the RMSE that the peer reaches."""
    results = measure_codecs(stack, {peer_name: peer_codec})
    rmse = compute_rmse(stack, results[peer_name][1])
    results |= measure_codecs(stack, build_imgsvd_codecs(stack, rmse=rmse))
    assert all(compute_rmse(stack, results[effort][1]) <= rmse for effort in EFFORTS)
    print_results(name, setting, stack, results)


def main(names):
    data_sets = {
        name: entry for name, entry in (CUBES_AND_MOVIES | VOLUMES).items() if name in names or not names
    }
    stacks = {name: load_stack(file_name, options) for name, (file_name, options, _) in data_sets.items()}
    columns = "codec", "bits per sample", "encoding", "decoding", "maximum error", "RMSE"

    print_header("data", "bound", *columns)
    ratios = {}
    for name, stack in stacks.items():
        for bound in data_sets[name][2]:
            results = measure_codecs(stack, build_bounded_codecs(stack, bound))
            assert all(np.abs(results[effort][1] - stack.astype(float)).max() <= bound for effort in EFFORTS)
            print_results(name, bound, stack, results)
            for codec_name, (figures, _) in results.items():
                ratios.setdefault(codec_name, []).append(figures / results["SZ3"][0])
    print_header("geometric mean over SZ3's", "size", "encoding speed", "decoding speed")
    for codec_name, rows in ratios.items():
        print_row(codec_name, *(f"{compute_geometric_mean(column):.3f}" for column in np.transpose(rows)))

    print_header("data", "lossless", *columns)
    for name, stack in stacks.items():
        results = measure_codecs(stack, build_lossless_codecs(stack))
        assert all(np.array_equal(decoded, stack) for _, decoded in results.values())
        print_results(name, "", stack, results)

    print_header("data", "equal RMSE at", *columns)
    for name, stack in stacks.items():
        for rate in SPERR_RATES:
            encode = partial(imagecodecs.sperr_encode, stack.astype("f4"), level=rate, mode="bpp")
            compare_at_rmse(name, f"{rate} bits", stack, "SPERR", (encode, imagecodecs.sperr_decode))
        for factor in X264_RATE_FACTORS if stack.dtype == np.uint8 else ():
            encode = partial(encode_video, stack, "libx264", crf=str(factor), tune="psnr")
            compare_at_rmse(name, f"CRF {factor}", stack, "x264", (encode, decode_video))


if __name__ == "__main__":
    with threadpool_limits(1):  # imgsvd follows the limit of BLAS
        main(sys.argv[1:])
