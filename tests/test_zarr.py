import subprocess
import sys
from pathlib import Path

import dask.array
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from zarr.abc.codec import BytesBytesCodec
from zarr.codecs import ShardingCodec, TransposeCodec, ZstdCodec

import imgsvd
from imgsvd import ImgsvdError
from imgsvd.zarr import ISVD
from tests.golden.v2.make import make_movie

COUNTS = make_movie(20, 30, 40)
PIPELINES = ["BatchedCodecPipeline", "FusedCodecPipeline"]
CONFIGURATIONS = ["plain", "transpose", "shards", "async_store"]
CONFIGURATIONS += ["compressed_shards", "transposed_shards", "async_codec"]

pytestmark = pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed` codec")


def create_zarr_array(store, template=COUNTS, chunks=(8, 16, 40), **options):
    return zarr.create_array(store, shape=template.shape, dtype=template.dtype, chunks=chunks, **options)


def compute_max_error(array):
    return np.abs(array[:] - COUNTS.astype(int)).max()


def test_new_process_finds_serializer_by_entry_point(tmp_path):
    create_zarr_array(tmp_path, serializer=ISVD(max_error=np.int64(4)))[:] = COUNTS
    code = f"import zarr; print(zarr.open_array({str(tmp_path)!r})[7, 8, 9])"
    assert abs(int(subprocess.check_output([sys.executable, "-c", code])) - int(COUNTS[7, 8, 9])) <= 4


@pytest.mark.parametrize("shape", [(), (50,), (5, 10), (5, 4, 3), (2, 3, 2, 2, 5, 6)])
@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4"])
def test_serializer_without_bound_is_lossless(rng, shape, dtype):
    values = np.asarray(rng.uniform(1, 100, shape)).astype(dtype)
    array = create_zarr_array({}, values, shape, serializer=ISVD())
    array[...] = values
    assert np.array_equal(array[...], values)


def test_edge_padding_is_excluded_from_rmse():
    array = create_zarr_array({}, chunks=(19, 29, 39), serializer=ISVD(rmse=10))
    array[:] = COUNTS
    errors = np.square(array[:] - COUNTS.astype(float))
    assert max(errors.mean(), errors[19].mean(), errors[:, 29].mean()) <= 100


class AsyncOnlyCodec(BytesBytesCodec):
    """An identity codec without synchronous methods, like many third-party ones."""

    def to_dict(self):
        return {"name": "identity"}

    def compute_encoded_size(self, input_byte_length, chunk_spec):
        return input_byte_length

    async def _encode_single(self, data, chunk_spec):
        return data

    _decode_single = _encode_single


def create_configured_array(pipeline, configuration, serializer, **options):
    """Return a (6, 6, 6) array with chunks of (4, 6, 6), in one of the `CONFIGURATIONS`."""
    shard = {
        "chunks": (8, 6, 6),
        "serializer": ShardingCodec(chunk_shape=(4, 6, 6), codecs=[serializer]),
        "compressors": None,
    }
    options |= {"store": {}, "chunks": (4, 6, 6), "serializer": serializer} | {
        "plain": {},
        "transpose": {"filters": TransposeCodec(order=(2, 1, 0)), "config": {"order": "F"}},
        "shards": {"shards": (8, 6, 6)},
        "async_store": {"shards": (8, 6, 6), "store": AsyncOnlyStore()},
        "compressed_shards": shard | {"compressors": ZstdCodec()},
        "transposed_shards": shard | {"filters": TransposeCodec(order=(0, 2, 1))},
        "async_codec": shard | {"compressors": AsyncOnlyCodec()},
    }[configuration]
    zarr.config.set({"codec_pipeline.path": f"zarr.core.codec_pipeline.{pipeline}"})
    return zarr.create_array(shape=(6, 6, 6), dtype="i2", **options)


class AsyncOnlyStore(zarr.storage.MemoryStore):
    """A store without synchronous methods, like a remote one."""

    get_sync = set_sync = delete_sync = None


@pytest.fixture(autouse=True)
def restore_pipeline():
    with zarr.config.set({"codec_pipeline.path": zarr.config.get("codec_pipeline.path")}):
        yield


@pytest.mark.parametrize("configuration", CONFIGURATIONS)
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_whole_write_is_lossy_and_partial_write_adds_no_error(rng, pipeline, configuration):
    array = create_configured_array(pipeline, configuration, ISVD(max_error=20))
    array[:] = samples = rng.normal(900, 90, array.shape).astype("i2")
    expected = array[:]
    assert 10 < abs(expected - samples).max() <= 20
    array[1] = expected[1] = samples[5]
    assert np.array_equal(array[:], expected)


class ZarrStateMachine(RuleBasedStateMachine):
    """Writes, appends and resizes, against a model in which NaN marks a sample that is unspecified."""

    @initialize(
        pipeline=st.sampled_from(PIPELINES),
        configuration=st.sampled_from(CONFIGURATIONS),
        fill_value=st.sampled_from([0, 900]),
    )
    def create_array(self, pipeline, configuration, fill_value):
        serializer = ISVD(max_error=20, nodata=-9999)
        self.array = create_configured_array(pipeline, configuration, serializer, fill_value=fill_value)
        self.model, self.rng = np.full(self.array.shape, float(fill_value)), np.random.default_rng(0)

    def make_samples(self, shape):
        return np.where(self.rng.random(shape) < 0.05, -9999, self.rng.normal(900, 90, shape)).astype("i2")

    @rule(start=st.integers(0, 8), length=st.integers(1, 8), rows=st.sampled_from(np.s_[:, 1:4, ::2]))
    def write_region(self, start, length, rows):
        key = np.s_[start : start + length, rows]
        self.array[key] = self.model[key] = self.make_samples(self.model[key].shape)

    @rule(frame_count=st.integers(1, 5))
    def append_frames(self, frame_count):
        self.array.append(samples := self.make_samples((frame_count, 6, 6)))
        self.model = np.concatenate([self.model, samples])

    @rule(frame_count=st.integers(1, 10))
    def resize_array(self, frame_count):
        self.array.resize((frame_count, 6, 6))  # Zarr keeps the cropped samples of an edge chunk
        self.model = np.concatenate([self.model, np.full((frame_count, 6, 6), np.nan)])[:frame_count]

    @invariant()
    def check_bound_and_sentinels(self):
        is_specified = ~np.isnan(self.model)
        actual, expected = self.array[:][is_specified], self.model[is_specified]
        assert abs(actual - expected).max() <= 20
        for sentinel in {-9999, self.array.fill_value} - {0}:
            assert np.array_equal(actual == sentinel, expected == sentinel)


def test_bound_holds_after_any_writes_appends_and_resizes():
    run_state_machine_as_test(ZarrStateMachine, settings=settings(max_examples=8, stateful_step_count=6))


@pytest.mark.parametrize("target", [{"max_error": 5}, {"rmse": 5}])
@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_nodata_and_fill_value_within_data_range_are_exact(rng, dtype, target):
    samples = rng.normal(900, 20, (4, 16, 16)).round().astype(dtype)
    array = create_zarr_array(
        {}, samples, samples.shape, serializer=ISVD(nodata=900, **target), fill_value=901
    )
    array[:] = samples
    decoded = zarr.open_array(array.store)[:]
    assert all(np.array_equal(decoded == sentinel, samples == sentinel) for sentinel in (900, 901))


@pytest.mark.parametrize(("shape", "fill_value"), [((8, 1, 16, 16, 1), 0), ((1, 8, 16, 16), 65535)])
def test_whole_chunk_has_size_of_encode_after_read(shape, fill_value):
    samples, store = COUNTS[:8, :16, :16], {}
    options = {"serializer": ISVD(max_error=9), "fill_value": fill_value, "compressors": None}
    array = create_zarr_array(store, samples.reshape(shape), shape, shards=shape, **options)
    array[:] = samples.reshape(shape)
    array[0]
    array[:] = samples.reshape(shape)
    size = sum(len(data) for key, data in store.items() if key != "zarr.json")
    assert size < len(imgsvd.encode(samples, max_error=9)) + 64  # the shard's index and the NoData value


@pytest.mark.parametrize("name", ["max_error", "rmse", "lossless"])
def test_array_of_release_2_0_decodes_to_same_samples(name):
    path = Path(__file__).parent / "golden" / "zarr" / "arrays.zarr.zip"
    with zarr.storage.ZipStore(path, mode="r") as store, np.load(path.with_suffix(".npz")) as expected:
        assert np.array_equal(zarr.open_array(store, path=name, mode="r")[:], expected[name])


def test_fast_effort_is_stored_and_keeps_bound_after_partial_write():
    array = create_zarr_array({}, serializer=ISVD(max_error=4, effort="fast"))
    array[:] = COUNTS
    reopened = zarr.open_array(array.store)
    reopened[3] = COUNTS[3]
    assert reopened.serializer == ISVD(max_error=4, effort="fast")
    assert compute_max_error(reopened) == 4


def test_lossless_array_accepts_partial_writes():
    array = create_zarr_array({}, COUNTS[:4], serializer=ISVD())
    for index, frame in enumerate(COUNTS[:4]):
        array[index] = frame
    assert np.array_equal(array[:], COUNTS[:4])


def test_serializer_rejects_invalid_bound_and_dtype():
    with pytest.raises(ImgsvdError, match="at least 0"):
        ISVD(max_error=-1)
    with pytest.raises(ImgsvdError, match="complex"):
        create_zarr_array({}, COUNTS.astype(complex), serializer=ISVD())
    with pytest.raises(ImgsvdError, match="nodata must be a value of the dtype uint16"):
        create_zarr_array({}, serializer=ISVD(nodata=-1))


def test_dask_workers_write_and_read_one_array(tmp_path):
    array = create_zarr_array(tmp_path, serializer=ISVD(max_error=4), compressors=None)
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(**options) as cluster, Client(cluster):
        source = dask.array.from_array(COUNTS, array.chunks)
        dask.array.store(source, array, lock=False)
        assert abs(dask.array.from_zarr(str(tmp_path)) - source.astype(int)).max().compute() == 4
