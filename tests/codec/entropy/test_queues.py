import numpy as np
import pytest
from scipy.stats import entropy

from imgsvd.codec.entropy.queues import QueueWriter, read_queues, write_queues
from imgsvd.codec.fields import PayloadReader


def assert_round_trip(values, classes):
    writer = QueueWriter()
    writer.write_batches(list(zip(values, classes, strict=True)))
    data = write_queues([writer])
    (reader,) = read_queues(PayloadReader(data), [(values.size, values.dtype)])
    assert np.array_equal([reader.read_batch(batch) for batch in classes], values)
    return len(data)


def test_queues_round_trip_batches_of_all_magnitudes(rng):
    classes = rng.integers(0, 64, (5, 3000))
    assert_round_trip(
        np.rint(rng.standard_cauchy(classes.shape) * 2.0 ** (classes / 2 - 8)).astype(int), classes
    )


@pytest.mark.parametrize("scale", [0.1, 0.5, 3, 200])
def test_write_queues_size_is_near_the_entropy_of_skewed_integers(rng, scale):
    values = np.rint((rng.gamma(2, size=(2, 100_000)) - 2) * scale).astype("i4")
    entropy_bytes = values.size * entropy(np.unique_counts(values).counts, base=2) / 8
    assert assert_round_trip(values, np.zeros_like(values)) < 1.02 * entropy_bytes + 40
