"""`measure`: the errors and sizes of an image at several ranks."""

from collections.abc import Iterable, Mapping

from imgsvd.api.conversion import ImageOrDecomposition, as_source
from imgsvd.linalg.tolerance import Solver
from imgsvd.lowrank.rules import ImageRank
from imgsvd.lowrank.sweep import RankSweep
from imgsvd.report.measure import Measurement, measure_sweep, validate_data_range
from imgsvd.report.methods import Method, validate_methods


def measure(
    image: ImageOrDecomposition,
    *,
    ranks: Iterable[ImageRank] | None = None,
    energies: Iterable[float] | None = None,
    relative_errors: Iterable[float] | None = None,
    center: bool = False,
    solver: Solver = "auto",
    compare: bool = False,
    methods: Mapping[str, Method] | None = None,
    data_range: float | None = None,
    axes: str | None = None,
) -> list[Measurement]:
    """Measure errors, Eckart–Young bounds, quality and sizes at several ranks, from one decomposition.

    Parameters
    ----------
    image : path, array, PIL image, Picture or Decomposition
        It must have no missing samples.
    ranks, energies, relative_errors : list, optional
        Give at most one, with values as in `decompose`, such as `ranks=[5, "auto"]`. By default the ranks
        are chosen from the image's size.
    center, solver, axes : optional
        As in `decompose`.
    compare : bool, optional
        Add the slow columns: SSIM, and the sizes of `.isvd` and of JPEG at the same PSNR.
    methods : dict of str to callable, optional
        Other methods to measure. `function(matrix, rank)` receives each channel as float64, and returns its
        approximation as an array or an `SVD`.
    data_range : float, optional
        The peak of PSNR and SSIM. By default 255 for 8-bit images, and otherwise the range of the samples.

    Returns
    -------
    list of Measurement
        For each of those values, a row for each channel and then one for the whole image: first those of
        the SVD, then those of each of `methods`.

    Examples
    --------
    >>> gray, whole = imgsvd.measure(np.diag([3.0, 2.0, 1.0]), ranks=[1])
    >>> round(whole.spectral_error, 6), round(whole.spectral_bound, 6)
    (2.0, 2.0)
    """
    validate_methods(methods)
    validate_data_range(data_range)
    source = as_source(image, axes)
    source.picture.check_complete()
    sweep = RankSweep(
        source.get_sweep_input(center),
        ranks=ranks,
        energies=energies,
        relative_errors=relative_errors,
        center=center,
        solver=solver,
    )
    return measure_sweep(source, sweep, compare=compare, methods=methods, data_range=data_range)
