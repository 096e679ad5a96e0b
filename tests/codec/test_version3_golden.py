import numpy as np
import pytest

from imgsvd import codec
from tests.codec import reference_container
from tests.codec.test_version2_golden import assert_pixels_match
from tests.golden.v3.make import ATTRS, GOLDEN_DIRECTORY


@pytest.mark.parametrize("name", sorted(path.stem for path in GOLDEN_DIRECTORY.glob("*.isvd")))
def test_decode_and_reference_decoder_reproduce_golden_pixels(name):
    data, expected = (
        (GOLDEN_DIRECTORY / f"{name}.isvd").read_bytes(),
        np.load(GOLDEN_DIRECTORY / f"{name}.npz"),
    )
    assert (data[4], codec.verify_bytes(data).method) == (3, name.split(".")[1])
    for pixels in codec.decode(data).pixels, reference_container.decode_file(data).data:
        assert_pixels_match(pixels, expected["pixels"], name)


def test_live_golden_file_has_its_groups_and_metadata():
    header = codec.verify_bytes((GOLDEN_DIRECTORY / "live.stack.isvd").read_bytes())
    assert header.frame_bounds.tolist() == [0, 1, 3, 7, 9]
    assert (header.metadata.attrs, header.metadata.nodata) == (ATTRS, 0)
