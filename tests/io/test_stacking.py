from contextlib import nullcontext

import numpy as np
import pytest

import imgsvd
from imgsvd import io


@pytest.mark.parametrize(
    ("names", "are_channels"),
    [
        ("Cycle1_Ch1_001 Cycle1_Ch1_002 Cycle1_Ch2_001", True),
        ("t0_ch00 t0_ch01", True),
        ("channel_1/a channel_2/a", True),
        ("ChanA_001 ChanB_001", True),
        ("C1-movie C2-movie", True),
        ("a_w1_t1 a_w2_t1", True),
        ("cell_DAPI cell_GFP", True),
        ("Ch2_001 Ch2_002", False),
        ("batch1 batch2", False),
        ("epoch_1 epoch_2", False),
        ("DSC001 DSC002", False),
        ("c1 c2 c3 c4 c5 c6 c7", False),
    ],
)
def test_open_stack_rejects_files_named_as_different_channels(tmp_path, names, are_channels):
    paths = [tmp_path / f"{name}.png" for name in names.split()]
    for path in paths:
        imgsvd.write(path, np.zeros((2, 2), np.uint8))
    expectation = (
        pytest.raises(imgsvd.ImgsvdError, match="different channels") if are_channels else nullcontext()
    )
    with expectation, io.open_stack(paths) as stream:
        assert stream.layout.shape == (len(paths), 2, 2)


def test_open_stack_keeps_shared_attrs_and_reports_others(tmp_path):
    paths = [tmp_path / f"{index}.tif" for index in range(3)]
    for path, attrs in zip(paths, [{"gain": 1}, {"gain": 1}, {"gain": 2, "note": None}], strict=True):
        imgsvd.write(path, np.zeros((2, 2), np.uint8), attrs=attrs | {"mouse": 7})
    with io.open_stack(paths) as stream:
        assert stream.metadata.attrs == {"mouse": 7}
        assert stream.metadata.dropped == ("attribute gain", "attribute note")
