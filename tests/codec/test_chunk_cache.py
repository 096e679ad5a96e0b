import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from imgsvd.codec.chunk_cache import ChunkCache


def list_decoded_indices(indices, max_size, thread_count=1):
    def decode(index):
        decoded.append(index)
        time.sleep(0.01 * (thread_count > 1))
        return np.array(index)

    decoded, cache = [], ChunkCache(decode, 1, max_size)
    with ThreadPoolExecutor(thread_count) as pool:
        assert list(pool.map(cache.get_chunk, indices)) == indices
    return decoded


def test_concurrent_readers_decode_chunk_once():
    assert list_decoded_indices([3] * 8, max_size=1, thread_count=8) == [3]


def test_cache_grows_for_interleaved_reads():
    assert len(list_decoded_indices([*range(8)] * 50, max_size=8)) < 16


@pytest.mark.parametrize("pass_count", [1, 3])
def test_cache_does_not_grow_for_sequential_passes(pass_count):
    decoded = list_decoded_indices([*range(20)] * pass_count + [18], max_size=8)
    assert len(decoded) == 20 * pass_count + 1
