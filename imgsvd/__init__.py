"""Low-rank image compression. Public names are imported on first use, so importing the package is fast."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from imgsvd import testing as testing
    from imgsvd.api.comparison import compare_images as compare_images
    from imgsvd.api.denoising import denoise as denoise
    from imgsvd.api.denoising import estimate_noise as estimate_noise
    from imgsvd.api.figures import contact_sheet as contact_sheet
    from imgsvd.api.figures import plot_layers as plot_layers
    from imgsvd.api.figures import plot_spectrum as plot_spectrum
    from imgsvd.api.lazy import LazyPicture as LazyPicture
    from imgsvd.api.lazy import open as open
    from imgsvd.api.lowrank import decompose as decompose
    from imgsvd.api.pca import PCA as PCA
    from imgsvd.api.pca import fit_pca as fit_pca
    from imgsvd.api.pca import outlier_scores as outlier_scores
    from imgsvd.api.pca import separate as separate
    from imgsvd.api.reports import measure as measure
    from imgsvd.api.stack_writer import StackWriter as StackWriter
    from imgsvd.api.storage import encode as encode
    from imgsvd.api.storage import write as write
    from imgsvd.codec import decode as decode
    from imgsvd.image.picture import Picture as Picture
    from imgsvd.io import read as read
    from imgsvd.linalg.factors import SVD as SVD
    from imgsvd.linalg.svd import truncated_svd as truncated_svd
    from imgsvd.lowrank.decomposition import Decomposition as Decomposition
    from imgsvd.plotting.factors import plot_factors as plot_factors
    from imgsvd.plotting.pca_plots import plot_components as plot_components
    from imgsvd.plotting.pca_plots import plot_reconstructions as plot_reconstructions
    from imgsvd.plotting.pca_plots import plot_variance as plot_variance
    from imgsvd.plotting.pca_scatter import plot_projection as plot_projection
    from imgsvd.plotting.pca_scatter import plot_scores as plot_scores
    from imgsvd.plotting.plots import plot_bounds as plot_bounds
    from imgsvd.plotting.plots import plot_quality as plot_quality
    from imgsvd.plotting.plots import plot_sizes as plot_sizes
    from imgsvd.report.measure import Measurement as Measurement
    from imgsvd.utils.errors import ImgsvdError as ImgsvdError
    from imgsvd.utils.errors import ImgsvdWarning as ImgsvdWarning

_NAMES_BY_MODULE = {
    "api.comparison": ["compare_images"],
    "api.denoising": ["denoise", "estimate_noise"],
    "api.figures": ["contact_sheet", "plot_layers", "plot_spectrum"],
    "api.lazy": ["LazyPicture", "open"],
    "api.lowrank": ["decompose"],
    "api.pca": ["PCA", "fit_pca", "outlier_scores", "separate"],
    "api.reports": ["measure"],
    "api.stack_writer": ["StackWriter"],
    "api.storage": ["encode", "write"],
    "codec": ["decode"],
    "image.picture": ["Picture"],
    "io": ["read"],
    "linalg.factors": ["SVD"],
    "linalg.svd": ["truncated_svd"],
    "lowrank.decomposition": ["Decomposition"],
    "plotting.factors": ["plot_factors"],
    "plotting.pca_plots": ["plot_components", "plot_reconstructions", "plot_variance"],
    "plotting.pca_scatter": ["plot_projection", "plot_scores"],
    "plotting.plots": ["plot_bounds", "plot_quality", "plot_sizes"],
    "report.measure": ["Measurement"],
    "utils.errors": ["ImgsvdError", "ImgsvdWarning"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
_SUBMODULES = ("sklearn", "testing", "zarr")

__all__ = sorted({*_MODULE_BY_NAME, "testing"} - {"open"})  # `open` would shadow the built-in

if not TYPE_CHECKING:  # so that a type checker still reports a misspelled name

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("imgsvd")
        if name in _SUBMODULES:
            return import_module(f"imgsvd.{name}")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'imgsvd' has no attribute {name!r}")
        return globals().setdefault(name, getattr(import_module(f"imgsvd.{_MODULE_BY_NAME[name]}"), name))


def __dir__() -> list[str]:
    return sorted([*__all__, "open"])
