import io
import json
import os
import platform
import subprocess
import sys
import zlib

import numpy as np
import pytest

import imgsvd
from imgsvd import Picture, codec
from imgsvd.codec.container.file import open_container
from imgsvd.codec.container.records import ContainerFile
from imgsvd.codec.fields import PayloadReader
from imgsvd.codec.wavelet.levels import LevelMap
from tests.codec import reference_container
from tests.golden.v1.make import subsample_pixels
from tests.golden.v2.make import GOLDEN_DIRECTORY, iter_cases, make_movie

CASES = {name: (picture, target) for name, picture, target in iter_cases()}


def assert_pixels_match(pixels, expected, name):
    """Assert equality. The patch and rank methods decode in floating point, and may differ by one level."""
    assert (pixels.shape, pixels.dtype) == (expected.shape, expected.dtype)
    if name.endswith(("patch", "rank")):
        assert np.abs(pixels.astype(float) - expected).max() <= 1
    else:
        assert pixels.tobytes() == expected.tobytes()


def test_every_golden_file_has_a_case():
    assert {path.stem for path in GOLDEN_DIRECTORY.glob("*.isvd")} == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_decode_reproduces_golden_pixels(name):
    data, (source, target) = (GOLDEN_DIRECTORY / f"{name}.isvd").read_bytes(), CASES[name]
    picture, header = codec.decode(data), codec.verify_bytes(data)
    assert_pixels_match(
        subsample_pixels(picture.pixels), np.load(GOLDEN_DIRECTORY / f"{name}.npz")["pixels"], name
    )
    assert (header.method, picture.layout, picture.get_set_fields()) == (
        name.split(".")[1],
        source.layout,
        source.get_set_fields(),
    )
    assert np.array_equal(picture.missing, source.missing)
    assert not target or header.target == codec.Target(**target)


@pytest.mark.parametrize("name", CASES)
def test_reference_decoder_matches_decode(name):
    data = (GOLDEN_DIRECTORY / f"{name}.isvd").read_bytes()
    reference, picture = reference_container.decode_file(data), codec.decode(data)
    assert_pixels_match(reference.data, picture.pixels, name)
    assert np.all(reference.mask == (picture.mask is not None and picture.mask))


def test_golden_files_use_every_level_kind_and_transform_kind():
    used = set()
    for name in CASES:
        file = io.BytesIO((GOLDEN_DIRECTORY / f"{name}.isvd").read_bytes())
        header, read_chunk = open_container(ContainerFile(file))
        if read_chunk(0).method == "stack":
            reader = PayloadReader(read_chunk(0).color)
            used |= {
                ("levels", LevelMap.from_reader(reader, header.dtype, 10**9).kind),
                ("transform", reader.read_bytes(1)[0]),
            }
    assert used == {("levels", kind) for kind in range(3)} | {("transform", kind) for kind in range(4)}


DECODE_SCRIPT = """
import json, sys, zlib, imgsvd, threadpoolctl
checksums = [zlib.crc32(imgsvd.read(path).pixels.tobytes()) for path in sys.argv[1:]]
print(json.dumps([checksums, [pool.get("architecture") for pool in threadpoolctl.threadpool_info()]]))
"""


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="selects x86-64 BLAS kernels")
def test_decode_is_bit_exact_across_blas_kernels_and_thread_counts(tmp_path, rng):
    counts = (
        make_movie(60, 90, 90) + np.einsum("fk,kyx", rng.random((60, 30)), rng.random((30, 90, 90))) * 900
    )
    imgsvd.write(tmp_path / "floats.isvd", Picture(counts, axes="TYX"), max_error=0.01)
    imgsvd.write(tmp_path / "counts.isvd", Picture(counts.astype("u2"), axes="TYX"))
    imgsvd.write(tmp_path / "fast.isvd", Picture(counts, axes="TYX"), max_error=0.01, effort="fast")
    imgsvd.write(tmp_path / "coarse.isvd", Picture(counts, axes="TYX"), max_error=100, effort="fast")
    paths = [*tmp_path.iterdir(), *GOLDEN_DIRECTORY.glob("*.stack.isvd")]
    expected, kernels = [zlib.crc32(imgsvd.read(path).pixels.tobytes()) for path in paths], set()
    for kernel, threads in ("Prescott", "1"), ("Nehalem", "3"), ("Haswell", "2"):
        environment = {
            "OPENBLAS_CORETYPE": kernel,
            "OPENBLAS_NUM_THREADS": threads,
            "IMGSVD_THREADS": threads,
        }
        environment["NPY_DISABLE_CPU_FEATURES"] = "X86_V3 X86_V4" if threads == "1" else ""
        output = subprocess.check_output(
            [sys.executable, "-c", DECODE_SCRIPT, *paths], env=os.environ | environment
        )
        checksums, architectures = json.loads(output)
        assert checksums == expected
        kernels.update(filter(None, architectures))
    assert len(kernels) in (0, 3)  # 0 if BLAS is not OpenBLAS
