import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from imgsvd import ImgsvdError, Picture, contact_sheet, decompose, measure
from imgsvd.lowrank.sweep import (
    RankSweep,
    choose_default_ranks,
    collect_bound_checks,
    compute_total_energy_fraction,
    list_channel_labels,
)


def make_blank_picture(height, width):
    return Picture(np.broadcast_to(np.uint8(0), (height, width)))


def test_choose_default_ranks_returns_round_numbers():
    assert choose_default_ranks(make_blank_picture(512, 768)) == [1, 2, 5, 10, 20, 50, 100]
    assert choose_default_ranks(make_blank_picture(4000, 3000)) == [2, 5, 10, 20, 50, 100, 200]
    assert choose_default_ranks(make_blank_picture(3, 100)) == [1, 2, 3]


@given(st.integers(1, 400))
def test_choose_default_ranks_returns_distinct_valid_ranks(side):
    ranks = choose_default_ranks(make_blank_picture(side, 500))
    assert ranks == sorted(set(ranks))
    assert len(ranks) == min(side, 7)
    assert 1 <= ranks[0] <= ranks[-1] <= side


@pytest.mark.parametrize(
    "options", [{"ranks": [1, 2, 3, 5, 8, 13, 21, 34]}, {"energies": [0.9, 0.99, 0.999]}]
)
@pytest.mark.parametrize("function", [measure, contact_sheet])
def test_sweep_decomposes_each_channel_once(function, options, thumbnail, solves):
    function(thumbnail, **options)
    assert len(solves) == 3


def test_total_energy_fraction_weights_channels_by_energy():
    pixels = np.dstack([np.diag([3.0, 2, 1]), np.diag([1.0, 1, 1]), np.zeros((3, 3))])
    assert compute_total_energy_fraction(
        RankSweep(Picture(pixels), ranks=[1]).decomposition
    ) == pytest.approx(10 / 17)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": [1], "energies": [0.9]}, "got both"),
        ({"ranks": []}, "at least one"),
        ({"ranks": 5}, r"for example \[5, 20, 50\]"),
        ({"ranks": [5, 0]}, "at least 1"),
        ({"energies": [95]}, "write 0.95"),
    ],
)
def test_measure_rejects_invalid_ranks_before_solving(options, message, thumbnail, solves):
    with pytest.raises(ImgsvdError, match=message):
        measure(thumbnail, **options)
    assert not solves


def test_sweep_of_decomposition_only_truncates(thumbnail, solves):
    sweep = RankSweep(decompose(thumbnail, rank=12, center=True))
    assert [step.ranks[0] for step in sweep.steps] == [1, 2, 3, 5, 7, 10, 12]
    assert len(solves) == 3
    assert all(
        check.is_satisfied for step in collect_bound_checks(sweep) for channel in step for check in channel
    )


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({"axes": "YXC"}, [(None, "R"), (None, "G"), (None, "B")]),
        ({"axes": "TYX"}, [(0, "gray"), (1, "gray"), (2, "gray")]),
        ({"axes": "CYX"}, [(None, "0"), (None, "1"), (None, "2")]),
        ({"axes": "YXC", "channel_names": "abc", "has_alpha": True}, [(None, "a"), (None, "b")]),
    ],
)
def test_list_channel_labels_uses_axes_and_channel_names(options, labels):
    assert list_channel_labels(Picture(np.zeros((3, 3, 3)), **options)) == labels
