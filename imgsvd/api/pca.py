"""`PCA`, `fit_pca`, `outlier_scores` and `separate`."""

from dataclasses import dataclass, field, replace
from typing import Any

from imgsvd.api.conversion import ImageLike, as_observations, as_picture
from imgsvd.image.picture import Picture
from imgsvd.linalg.ranks import Rank, RankRule
from imgsvd.linalg.tolerance import Solver, check_solver
from imgsvd.pca.fit import fit_table
from imgsvd.pca.model import PCAModel
from imgsvd.pca.outliers import compute_outlier_scores
from imgsvd.pca.separation import separate_background
from imgsvd.pca.table import ObservationTable, convert_to_table, get_column_names
from imgsvd.utils.arrays import FloatArray


@dataclass(frozen=True, eq=False, kw_only=True)
class PCA(PCAModel):
    """The model row ≈ mean + scale · (scores @ components), as returned by `fit_pca` and `PCA.load`.

    Attributes
    ----------
    mean, scale : (p,) array
        `scale` is the standard deviation with `standardize=True`, and 1 otherwise or for a constant column.
    components : (r, p) array
        Orthonormal rows.
    singular_values : (r,) array
    total_variance : float
        The sum of the variances of all columns, in units of `scale`.
    count : int
        The number of fitted rows.
    shape : tuple of int
        The shape of one observation before it was flattened.
    columns : tuple of str, or None
        The column names of a data frame, or the band names of an image.

    Examples
    --------
    >>> model = imgsvd.fit_pca([[1, 2], [2, 4], [3, 6]], rank=1)
    >>> model.fill([5, np.nan]).round(6)
    array([ 5., 10.])
    """

    # The `axes` given to `fit_pca`, for arrays with the fitted shape after the first axis.
    axes_by_shape: dict[tuple[int, ...], str] = field(default_factory=dict, repr=False)

    def as_observations(self, rows: Any) -> Any:
        """Convert `rows` as `fit_pca` converted its data."""
        shape = () if isinstance(rows, Picture) else getattr(rows, "shape", ())
        return as_observations(rows, self.axes_by_shape.get(tuple(shape[1:])))


def fit_pca(
    data: ObservationTable | ImageLike,
    *,
    rank: Rank | None = None,
    energy: float | None = None,
    relative_error: float | None = None,
    standardize: bool = False,
    solver: Solver = "auto",
    axes: str | None = None,
) -> PCA:
    """Fit the principal components of a table, a stack of images, or the bands of one image.

    Parameters
    ----------
    data : array, data frame, SciPy sparse matrix, Picture or path
        The observations of an array lie along its first axis. Those of a stack are its frames, and those of
        a single image are its pixels. NaN, infinite, masked and NoData entries are excluded as missing.
    rank : int or "auto", optional
        The maximum number of components. "auto" retains those above the noise, as in `truncated_svd`.
    energy : float, optional
        Alternatively, the fraction of the variance that the components must explain.
    relative_error : float, optional
        Alternatively, the largest Frobenius error of the reconstruction, relative to the centered data.
    standardize : bool
        Divide each column by its standard deviation first.
    solver : {"auto", "exact"}
        As in `truncated_svd`.
    axes : str, optional
        Treat an array as an image with these axes, as in `Picture`.

    Returns
    -------
    PCA

    Examples
    --------
    >>> model = imgsvd.fit_pca([[1, 2], [2, 4], [3, np.nan], [4, 8], [5, 10]], rank=1)
    >>> model.components.round(2)
    array([[0.45, 0.89]])
    """
    observations = as_observations(data, axes)
    rule = RankRule(rank=rank, energy=energy, relative_error=relative_error)
    check_solver(solver)
    table, shape = convert_to_table(observations)
    has_bands = isinstance(observations, Picture) and len(shape) == 1
    names = observations.channel_names if has_bands else get_column_names(observations)
    model = fit_table(table, rule, standardize=standardize, solver=solver)
    model = replace(model, shape=shape, columns=names and names[: table.shape[1]])
    axes_by_shape = {observations.shape[1:]: axes} if axes and len(axes) > 2 else {}
    return PCA(**vars(model), axes_by_shape=axes_by_shape)


def outlier_scores(
    data: ObservationTable | ImageLike, *, rank: int | None = None, axes: str | None = None
) -> FloatArray:
    """Compute a score for each observation that increases with its distance from the others.

    Parameters
    ----------
    data, axes
        As in `fit_pca`. Observations of shape (H, W) or (H, W, C) are scored as a sequence of images.
        One-dimensional observations are scored as the rows of a table.
    rank : int, optional
        By default the smallest of 50, a fifth of the row count and half of the column count.

    Returns
    -------
    (n,) array
        In robust standard deviations, so typical observations score below 4.

    Examples
    --------
    >>> table = np.random.default_rng(0).normal(size=(100, 1)) * [1, 2, 3, 4]
    >>> table[7] = [1, 2, 4, 3]
    >>> int(imgsvd.outlier_scores(table).argmax())
    7
    """
    return compute_outlier_scores(as_observations(data, axes), rank=rank)


def separate(
    stack: ImageLike, *, rank: int | None = None, axes: str | None = None
) -> tuple[Picture, Picture]:
    """Separate the frames of a static camera into a low-rank background and a foreground.

    Parameters
    ----------
    stack : path, array or Picture
        At least three frames.
    rank : int, optional
        The rank of the background; rank 1 is one image whose brightness varies. By default it is as high
        as the changes of illumination require.
    axes : str, optional
        The axes of an array, as in `Picture`. By default FYX, FYXC, or FCYX if the last axis has more than
        4 elements.

    Returns
    -------
    background : Picture
        With the stack's dtype, alpha, metadata and missing samples.
    foreground : Picture
        The stack minus the background: floats without alpha, and NaN where a sample is missing.

    Examples
    --------
    >>> video = np.full((9, 4, 9), 100, np.uint8)
    >>> video[range(9), 2, range(9)] = 30
    >>> background, foreground = imgsvd.separate(video)
    >>> int(background.pixels.min()), float(foreground.pixels[5, 2, 5])
    (100, -70.0)
    """
    return separate_background(as_picture(stack, axes, assume_frames=True), rank=rank)
