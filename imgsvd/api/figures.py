"""The figures that take an image: `contact_sheet`, `plot_layers` and `plot_spectrum`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from imgsvd.api.conversion import ImageOrDecomposition, as_picture, as_source
from imgsvd.image.metadata import Metadata
from imgsvd.image.picture import Picture
from imgsvd.lowrank.color import ColorSpace
from imgsvd.lowrank.decomposition import Decomposition, decompose_by_rule
from imgsvd.lowrank.rules import ImageRank, list_fixed_ranks
from imgsvd.lowrank.sweep import build_rank_rules
from imgsvd.plotting.sheet import draw_sheet
from imgsvd.plotting.sheet_rows import SheetOptions, build_sheet_row
from imgsvd.plotting.spectrum import ChannelSpectra, draw_channel_spectra
from imgsvd.plotting.style import draw_plot
from imgsvd.report.methods import Method
from imgsvd.report.source import ImageSource
from imgsvd.utils.arrays import as_real_array
from imgsvd.utils.errors import ImgsvdError


def contact_sheet(
    image: ImageOrDecomposition | Mapping[str, ImageOrDecomposition],
    *,
    ranks: Iterable[ImageRank] | None = None,
    energies: Iterable[float] | None = None,
    relative_errors: Iterable[float] | None = None,
    qualities: Iterable[int] | None = None,
    psnrs: Iterable[float] | None = None,
    sizes: Iterable[int] | None = None,
    methods: Mapping[str, Method] | None = None,
    reconstructions: Mapping[str, ImageOrDecomposition] | None = None,
    center: bool = False,
    residuals: bool = False,
    zoom: Sequence[int] | None = None,
    frame: int | None = None,
    numbers: bool = False,
    columns: int | None = None,
    figsize: Sequence[float] | None = None,
    title: bool = True,
    footer: bool = True,
    axes: str | None = None,
) -> Figure:
    """Draw the original beside its approximations, each labeled with its PSNR and its `.isvd` size.

    Parameters
    ----------
    image : path, array, PIL image, Picture or Decomposition
        Or a mapping from names to these, which gives one row for each.
    ranks, energies, relative_errors, qualities, psnrs, sizes : list, optional
        Give at most one, for one tile per value. The first three are as in `decompose`, so a rank may be
        "auto"; the last three are targets of `encode`. By default the ranks are chosen from the image's
        size, up to the rank of a `Decomposition`.
    methods : dict of str to callable, optional
        As in `measure`. Each adds a tile for each rank, labeled with its error over the Eckart–Young bound.
    reconstructions : dict of str to image, optional
        Finished images of the same shape and scale as `image`, to add as tiles with their PSNR.
    center, axes : optional
        As in `decompose`.
    residuals : bool, optional
        Add each tile's error, all on one color scale.
    zoom : (x, y), optional
        Add a crop around this pixel, without resampling.
    frame : int, optional
        The index of the frame to show. By default the frame with the highest contrast.
    numbers : bool, optional
        Add the count of stored numbers, r(m + n + 1), to the labels.
    columns : int, optional
        The number of tiles in each row, the original included.
    figsize : (width, height), optional
        The size of the figure in inches, to which the tiles and fonts are fitted.
    title, footer : bool, optional
        Whether to draw the name above the tiles, and the explanation below them.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> imgsvd.contact_sheet("samples/camera.png", ranks=[5, 20], numbers=True).savefig("ranks.png")
    """
    sources = _convert_sources(image, axes)
    options = SheetOptions(
        image_count=len(sources),
        methods=methods,
        reconstructions={} if reconstructions is None else _convert_reconstructions(reconstructions, sources),
        columns=columns,
        figsize=figsize,
        ranks=ranks,
        energies=energies,
        relative_errors=relative_errors,
        qualities=qualities,
        psnrs=psnrs,
        sizes=sizes,
        center=center,
        residuals=residuals,
        zoom=zoom,
        frame=frame,
        numbers=numbers,
        title=title,
        footer=footer,
    )
    return draw_sheet([build_sheet_row(source, options)[0] for source in sources], options)


def _convert_sources(
    images: ImageOrDecomposition | Mapping[str, ImageOrDecomposition], axes: str | None
) -> list[ImageSource]:
    """Return the source of each row: of one image, or of each value of a mapping from names to images."""
    if isinstance(images, Mapping):
        return [as_source(image, axes)._replace(name=str(name)) for name, image in images.items()]
    return [as_source(images, axes)]


def _convert_reconstructions(images: object, sources: list[ImageSource]) -> dict[str, Picture]:
    """Return each of `images` as a `Picture` with the axes of the single image in `sources`."""
    if not isinstance(images, Mapping) or len(sources) != 1:
        raise ImgsvdError(
            "reconstructions must map labels to approximations of a single image, got "
            f"{type(images).__name__} for {len(sources)} image(s); for example {{'JPEG': pixels}}"
        )
    original, pictures = sources[0].picture, {}
    layouts = {layout.shape: layout for layout in (original.layout.without_alpha(), original.layout)}
    for label, image in images.items():
        name = f"reconstruction {label!r}"
        image = image.to_picture() if isinstance(image, Decomposition) else image
        is_array = isinstance(image, np.ndarray | list)
        pixels = as_real_array(image, name) if is_array else as_picture(image).pixels
        if pixels.shape not in layouts:
            raise ImgsvdError(f"{name} must have the image's shape {original.shape}, got {pixels.shape}")
        picture = Picture.from_pixels(pixels, layouts[pixels.shape], Metadata())
        missing, allowed = picture.missing_color, original.missing_color
        if missing is not None and (
            count := np.count_nonzero(missing if allowed is None else missing & ~allowed)
        ):
            raise ImgsvdError(
                f"{name} must be finite where the image is, got {count:,} NaN or infinite values"
            )
        if picture.dtype != original.dtype:  # its alpha is then on the scale of another dtype
            picture = Picture.from_frames(picture.color, original.layout.without_alpha(), Metadata())
        pictures[str(label)] = picture
    return pictures


def plot_layers(
    image: ImageOrDecomposition | Mapping[str, ImageOrDecomposition],
    *,
    ranks: Iterable[int] | None = None,
    center: bool = False,
    frame: int | None = None,
    title: bool = True,
    footer: bool = True,
    axes: str | None = None,
) -> Figure:
    """Draw the terms σᵢuᵢvᵢᵀ of an image, each below the partial sum that ends with it.

    Parameters
    ----------
    image, center, frame, title, footer, axes
        As in `contact_sheet`.
    ranks : list of int, optional
        The terms to draw, by default the first four. A single rank selects all terms up to it.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> imgsvd.plot_layers("samples/camera.png", ranks=[1, 2, 3, 10]).savefig("layers.png")
    """
    sources = _convert_sources(image, axes)
    options = SheetOptions(
        image_count=len(sources),
        layers=True,
        ranks=ranks,
        center=center,
        frame=frame,
        title=title,
        footer=footer,
    )
    return draw_sheet([build_sheet_row(source, options)[0] for source in sources], options)


def plot_spectrum(
    image: ImageOrDecomposition,
    *,
    ranks: Iterable[ImageRank] | None = None,
    center: bool = False,
    linear: bool = False,
    ax: Axes | None = None,
    axes: str | None = None,
) -> Figure:
    """Plot each channel's singular values, and the image's cumulative energy on a second axis.

    Parameters
    ----------
    image : path, array, PIL image, Picture or Decomposition
        It must have no missing samples.
    ranks : list, optional
        The ranks to mark, as in `contact_sheet`. By default those of a `Decomposition`.
    center, axes : optional
        As in `decompose`. A centered `Decomposition` implies `center`.
    linear : bool, optional
        Use a linear rank axis instead of a logarithmic one.
    ax : matplotlib.axes.Axes, optional
        The subplot to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> imgsvd.plot_spectrum("samples/camera.png", ranks=[5, 20], linear=True).savefig("spectrum.png")
    """
    source = as_source(image, axes)
    decomposition = source.get_sweep_input(center)
    color_space: ColorSpace = "rgb"
    if isinstance(decomposition, Decomposition):
        center, color_space = decomposition.centered, decomposition.color_space
        ranks = [decomposition.ranks] if ranks is None else ranks
    spectra, marked_ranks = ChannelSpectra.from_picture(source.picture, center, color_space), []
    for rule in [] if ranks is None else build_rank_rules(ranks, None):
        if rule.is_auto:
            channel_ranks = decompose_by_rule(source.picture, rule, center, "auto", color_space).ranks
        else:
            channel_ranks = list_fixed_ranks(rule, source.picture.layout.color_shape)
        marked_ranks += [min(channel_ranks), max(channel_ranks)]
    return draw_plot(partial(draw_channel_spectra, spectra, source.name, marked_ranks, linear), ax)
