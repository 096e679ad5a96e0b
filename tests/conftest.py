import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

ROOT = Path(__file__).parent.parent

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """Exempt the imported modules and the collected tests from garbage collection, and collect less often."""
    given(st.none())(lambda _: None)()  # its first run looks for referrers, which must not be frozen
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def samples():
    return ROOT / "samples"


@pytest.fixture(scope="session")
def data():
    """The directory of real files, which is not part of the repository."""
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the test data in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def photo(samples):
    """A read-only 300×451 color photograph."""
    return np.asarray(Image.open(samples / "chelsea.png"))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def thumbnail(photo):
    """A 60×91 color photograph."""
    return photo[::5, ::5]


@pytest.fixture
def solves(monkeypatch):
    """The list of matrices passed to the solver so far."""
    from imgsvd.lowrank import decomposition

    calls, solve = [], decomposition.solve_stack

    def record_call(stack, *args, **options):
        calls.extend(stack)
        return solve(stack, *args, **options)

    monkeypatch.setattr(decomposition, "solve_stack", record_call)
    return calls


@pytest.fixture
def recording(rng):
    """A factory of a simulated calcium recording and its ground truth, with bleaching and photon noise."""

    from scipy.ndimage import gaussian_filter
    from scipy.signal import lfilter

    def simulate_recording(frames=300, side=48, photons=10, brightness=3, bleaching=0.3):
        scene = gaussian_filter(rng.normal(size=(side, side)), 2)
        y, x = np.mgrid[:side, :side]
        cells = [np.exp(-((y - a) ** 2 + (x - b) ** 2) / 12) for a, b in rng.uniform(0, side, (12, 2))]
        spikes = (rng.random((frames, 12)) < 0.01) * rng.lognormal(0, 0.6, (frames, 12)) * brightness
        light = np.exp(0.3 * scene / scene.std()) + np.tensordot(
            lfilter([1], [1, -0.88], spikes, 0), cells, 1
        )
        light *= photons * np.linspace(1, 1 - bleaching, frames)[:, None, None]
        noisy = 30 * rng.poisson(light) + rng.normal(500, 8, light.shape)
        return noisy.round().astype(np.uint16), 30 * light + 500

    return simulate_recording


@pytest.fixture
def threaded_workers(monkeypatch):
    """Run batch jobs on a thread, which starts faster than a process. Calls and results are still pickled."""

    def copy_by_pickle(value):
        return pickle.loads(pickle.dumps(value))

    class PicklingExecutor(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            function, arguments = copy_by_pickle((function, arguments))
            return super().submit(lambda: copy_by_pickle(function(*arguments)))

    monkeypatch.setattr("imgsvd.batch.pool.WorkerPool", lambda *_, **__: PicklingExecutor(1))
