"""Benchmark `fit_pca` against scikit-learn's solvers and imputer, and score planted outliers.

`python pca.py MOVIE` instead prints the time and peak memory of `imgsvd pca` on that stack.
"""

import sys
import tempfile
import warnings
from functools import partial

import numpy as np
from common import DATA_DIRECTORY, measure_best_time, print_header, print_row, run_command
from PIL import Image
from scipy import sparse
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.impute import IterativeImputer
from threadpoolctl import threadpool_limits

import imgsvd

TOLERANCE = 1e-4  # of the `auto` solver, relative to the minimum Frobenius error


def load_faces():
    """Return the 400 faces as a uint8 matrix (400, 10304)."""
    paths = sorted((DATA_DIRECTORY / "stacks" / "orl_faces").rglob("*.pgm"))
    return np.stack([np.asarray(Image.open(path)).ravel() for path in paths])


def generate_tfidf(document_count=20_000, document_length=150, topic_count=100, word_count=50_000, seed=0):
    """Return a float32 CSR matrix (document_count, word_count) of generated documents.

    Word frequencies follow Zipf's law. Half of a document's words use the global frequency order and half
    its topic's order. The fraction of documents with topic k is proportional to 1/√k.
    """
    rng = np.random.default_rng(seed)
    zipf = 1 / np.arange(1, word_count + 1)
    topic_weights = 1 / np.sqrt(np.arange(1, topic_count + 1))
    topic_ids = rng.choice(topic_count, document_count, p=topic_weights / topic_weights.sum())
    topic_orders = np.stack([rng.permutation(word_count) for _ in range(topic_count)])
    frequency_ranks = rng.choice(word_count, (document_count, document_length), p=zipf / zipf.sum())
    word_ids = np.where(
        rng.random(frequency_ranks.shape) < 0.5,
        frequency_ranks,
        topic_orders[topic_ids[:, None], frequency_ranks],
    )
    coordinates = (
        np.repeat(np.arange(document_count, dtype=np.int32), document_length),
        word_ids.ravel().astype(np.int32),
    )
    counts = sparse.csr_matrix(
        (np.ones(word_ids.size, np.float32), coordinates), shape=(document_count, word_count)
    )
    return TfidfTransformer().fit_transform(counts).astype(np.float32)


def compute_projection_error(matrix, components):
    """Return the Frobenius error of projecting the centered `matrix` on `components`."""
    matrix = matrix.astype(np.float64)
    basis = np.linalg.qr(components.T.astype(np.float64))[0]
    mean = np.asarray(matrix.mean(axis=0)).ravel()
    squares = matrix.multiply(matrix) if sparse.issparse(matrix) else matrix**2
    total = squares.sum() - matrix.shape[0] * mean @ mean
    return np.sqrt(total - np.sum((matrix @ basis - mean @ basis) ** 2))


def time_fit(fit):
    """Return the time of `fit` with the faster of 1 and 2 BLAS threads, and its result."""
    runs = []
    for thread_count in (1, 2):
        with threadpool_limits(thread_count):
            runs.append(measure_best_time(fit, budget_seconds=0.7))
    return min(runs, key=lambda run: run[0])


def fit_with_sklearn(matrix, rank, **options):
    return PCA(rank, random_state=0, **options).fit(matrix).components_


def compare_solvers(name, matrix, rank, peers):
    """Print one row for imgsvd and one for each of `peers`, the first of which must be exact."""
    imgsvd_seconds, components = time_fit(lambda: imgsvd.fit_pca(matrix, rank=rank).components)
    floats = matrix.astype(np.float32)
    results = {
        label: time_fit(partial(fit_with_sklearn, floats, rank, **options))
        for label, options in peers.items()
    }
    min_error = compute_projection_error(matrix, next(iter(results.values()))[1])
    print_row(
        name,
        "imgsvd",
        f"{imgsvd_seconds * 1e3:.0f}",
        f"{compute_projection_error(matrix, components) / min_error - 1:.0e}",
        "",
    )
    for label, (seconds, components) in results.items():
        excess = compute_projection_error(matrix, components) / min_error - 1
        speedup = f"{seconds / imgsvd_seconds:.1f}×" if excess <= TOLERANCE else "not accurate enough"
        print_row(name, f"scikit-learn {label}", f"{seconds * 1e3:.0f}", f"{excess:.0e}", speedup)


def generate_ratings(user_count, film_count, factor_count, seed=0):
    """Return integer ratings from 1 to 5: a bias per film, latent factors, and noise of σ = 0.4."""
    rng = np.random.default_rng(seed)
    preferences = rng.normal(size=(user_count, factor_count)) @ rng.normal(
        0, factor_count**-0.5, (factor_count, film_count)
    )
    return np.clip(
        np.round(preferences + rng.normal(3, 0.3, film_count) + rng.normal(0, 0.4, preferences.shape)), 1, 5
    )


def compare_imputation(name, complete, rank):
    """Impute a random half of the entries of `complete`. imgsvd's time includes the fit and `fill`."""
    missing = np.random.default_rng(1).random(complete.shape) < 0.5
    matrix = np.where(missing, np.nan, complete)
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        imgsvd_run = measure_best_time(lambda: imgsvd.fit_pca(matrix, rank=rank).fill(matrix))
        peer_run = measure_best_time(lambda: IterativeImputer(random_state=0).fit_transform(matrix))
    errors = (
        f"{np.sqrt(np.mean((filled - complete)[missing] ** 2)):.3f}" for _, filled in (imgsvd_run, peer_run)
    )
    print_row(name, rank, *errors, f"{imgsvd_run[0] * 1e3:.0f}", f"{peer_run[0] / imgsvd_run[0]:.0f}×")


def benchmark_outliers():
    frames = imgsvd.read(DATA_DIRECTORY / "stacks/two_photon_movie.tif").pixels.copy()
    outliers = {
        "flipped": frames[50, ::-1],
        "blank": frames[130].mean(),
        "shifted 3 pixels": np.roll(frames[210], 3, axis=1),
        "blurred": gaussian_filter(frames[290], 1.5),
        "repeated": frames[369],
        "20% flash": frames[450] * 1.2,
    }
    indices = range(50, 451, 80)
    for index, frame in zip(indices, outliers.values(), strict=True):
        frames[index] = frame
    scores = imgsvd.outlier_scores(frames)
    print_header("outlier score", *outliers, "highest other frame")
    print_row(
        "two-photon movie",
        *(f"{score:.1f}" for score in [*scores[indices], np.delete(scores, [*indices, 369]).max()]),
    )


def main():
    print_header("data", "solver", "ms", "excess error", "imgsvd is faster by")
    randomized = {
        f"randomized, {count} iterations": {"svd_solver": "randomized", "iterated_power": count}
        for count in (4, 7, 10)
    }
    arpack = {"arpack": {"svd_solver": "arpack"}}
    compare_solvers(
        "400 faces, rank 40", load_faces(), 40, {"full": {"svd_solver": "full"}} | arpack | randomized
    )
    compare_solvers("TF-IDF 20,000 × 50,000, rank 50", generate_tfidf(), 50, arpack)
    print_header(
        "half missing", "rank", "RMSE of `fill`", "of `IterativeImputer`", "ms", "imgsvd is faster by"
    )
    compare_imputation("300 × 20 ratings of rank 3", generate_ratings(300, 20, 3), 3)
    compare_imputation("1,000 × 50 ratings of rank 5", generate_ratings(1000, 50, 5), 5)
    compare_imputation("the same, with too high a rank", generate_ratings(1000, 50, 5), 15)
    compare_imputation("handwritten digits 1,797 × 64", load_digits().data, 30)
    benchmark_outliers()
    cube = imgsvd.read(DATA_DIRECTORY / "stacks/indian_pines_145x145x200.npy", axes="hwc")
    print_header("cube", "the first component explains")
    print_row("Indian Pines", f"{imgsvd.fit_pca(cube, rank=1).explained_variance_ratio[0]:.1%}")


def benchmark_movie(movie_path):
    with tempfile.TemporaryDirectory() as directory:
        seconds, megabytes = run_command(
            sys.executable, "-m", "imgsvd", "pca", movie_path, "-o", directory, "-q"
        )
    print_header("`imgsvd pca`", "seconds", "peak MB")
    print_row(movie_path, f"{seconds:.0f}", f"{megabytes:.0f}")


if __name__ == "__main__":
    benchmark_movie(sys.argv[1]) if sys.argv[1:] else main()
