"""The constants and tables that a decoder depends on. Changing one makes existing files unreadable.

docs/format.md and the pages it links to define them. Those of the fast variant and of the records, and all
tuning constants, are in the modules that use them.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

# The container

MAGIC, VERSION = b"\x89SVD", 3  # of new files; earlier versions are only read
CHECKSUM_BYTES = 4

# A file stores its method and its dtype as indices into these tuples, and its targets as these letters.
type CodingMethod = Literal["lossless", "rank", "patch", "stack", "jpeg", "scaled"]
METHODS: tuple[CodingMethod, ...] = ("lossless", "rank", "patch", "stack", "jpeg", "scaled")
SAMPLE_DTYPES = tuple(map(np.dtype, ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]))
TARGET_LETTERS = {
    "rank": "K",
    "energy": "N",
    "relative_error": "E",
    "quality": "Q",
    "psnr": "P",
    "rmse": "R",
    "size": "S",
    "max_error": "M",
    "error_unit": "U",
    "unit_values": "V",
    "effort": "F",
    "chunks": "C",
}

# The header flags of format version 2, and of version 1.
ALPHA_FLAG, RANKS_FLAG, CENTERED_FLAG, CHUNKED_FLAG, MISSING_FLAG, MASK_FLAG = 1, 2, 4, 8, 16, 32
YCBCR_FLAG = 64  # from version 3
V1_STACK, V1_CHANNEL_AXIS, V1_ALPHA, V1_RANKS, V1_CENTERED = 1, 2, 4, 8, 16
# The bits of a chunk's first byte.
METHOD_MASK, CHUNK_PART_FLAGS = 15, {"alpha": 16, "exact": 32, "mask": 64, "limits": 128}

METADATA_TAGS = {
    "icc_profile": "p",
    "cicp": "c",
    "dpi": "r",
    "durations": "t",
    "loop": "l",
    "exif": "e",
    "lookup_tables": "u",
}
JSON_TAG = "j"  # the section that holds all other metadata fields
MAX_METADATA_BYTES = 2**26  # per section; the largest real ICC profiles are a few megabytes

# The run-length entropy coder

CLASS_COUNT = 64
INDEX_BITS = 48  # a segment holds fewer than 2⁴⁸ integers
TOKEN_COUNT = 32
ESCAPE_TOKEN = TOKEN_COUNT - 1  # indicates that the remainder of the value is stored separately
SCALE_COUNT, SHIFT_COUNT = 32, 55
# In units of 1/64. A negative weight gives a lighter than geometric tail, and a positive one a heavier tail.
TAIL_WEIGHTS = (-16, -8, -4, 0, 4, 8, 16, 32, 64)
RANS_PRECISION = 13  # the frequencies of a table sum to 2¹³
RANS_MIN_STATE = 1 << 16  # a state is in [2¹⁶, 2³²)
MAX_LANE_TOKENS = 4096

# The lossless method

PNG, PNG_OF_DIFFERENCES, WEBP, ZSTD = range(4)  # the first byte of the payload
WEBP_MAX_SIDE = 16383  # the limit of WebP; a larger image is split into tiles

# The rank method

MAX_EXPONENT = 2200  # a weight is 2^(exponent/2), which is outside the float64 range beyond this
NEIGHBOR_WEIGHTS = (1, 2, 3, 4, 4, 4, 3, 2, 1)  # of adjacent frequencies, in the expected magnitude
MAX_MAGNITUDE = 1 << 14  # the context model clips magnitudes to this
RUNNING_MEAN_TERMS = 4  # the approximate window of the running mean of magnitudes
FIRST_TERM_CLASS = 40  # the first term has no context, and is classified by frequency starting at this class

# The patch method: flags and units

PRECISE_FLAG, VERSION_2_FLAG, PERCEPTUAL_FLAG, TRANSPOSED_FLAG = 1, 2, 4, 8
STEP_CODES_PER_OCTAVE = 1024  # the quantization step is 2^(code / 1024)
MAX_STEP_CODE = 1000 * STEP_CODES_PER_OCTAVE
MEAN_UNITS = 1 << 15  # per step, for a channel mean: a uniform color is exact even at the coarsest step
MAX_PRECISION = 50  # fractional bits of the entries of a KLT vector
CAYLEY_UNITS = 64  # version 1 stores Cayley parameters, in units of 1/64

# The patch method: geometry

CELL_SIDE, COARSE_CELL_SIDE = 8, 4  # in the image, and in each coarser plane of means
MAX_TOP_SIDE = 8  # a plane of means is stored untransformed once neither side exceeds this
SQUARE_SIDE = 4  # in cells
STRIP_CELLS = 1 << 15  # summed over all planes

# A group has at most 256 channels, and fewer if its KLT vectors would cost more bits than they save or if the
# thinnest strip would be large. The minimum of 16 limits the group count of a long stack of tiny frames.
GROUP_CHANNEL_RANGE, PIXELS_PER_CHANNEL, MAX_GROUP_ROW_SAMPLES = (16, 256), 16, 1 << 18

# The patch shape (height, width) in cells for each choice. The choices of transposed shapes differ in sign.
SQUARE_SHAPES = {0: (4, 4), 1: (2, 4), -1: (4, 2), 2: (1, 4), -2: (4, 1)}
QUARTER_SHAPES = {0: (2, 2), 1: (1, 2), -1: (2, 1), 2: (1, 1)}
SPLIT_CHOICE = 3  # the choice of a square that is split into quarters

# The patch method: the lapped DCT

# The lapped filter's gain for a gradient across a border. It gives the smallest files on the Kodak images.
LAPPING_SCALE = 1.25
COARSE_WEIGHT = 1.0625  # per axis: neighboring means overlap, so their errors have a larger weight

# The patch method: entropy classes

MIN_CLASS_OCTAVE = 9  # the first 31 classes are for coefficients: two per octave, from 2⁹ to 2²⁴
MEAN_CLASS, VECTOR_CLASS, CAYLEY_CLASS, FILTER_CLASS, TOP_CLASS = range(31, 36)
SQUARE_CLASSES, QUARTER_CLASSES = (36, 37), (38, 39)  # one per layer
KNOT_CLASS, MASKING_CLASSES = 40, (41, 42)

# By cell side: the first component of each frequency band. Most bands start at an antidiagonal.
BAND_STARTS = {CELL_SIDE: (0, 2, 5, 9, 14, 20, 27, 35, 42, 53), COARSE_CELL_SIDE: (0, 2, 5, 9)}
# By cell side: the coding pass of a cell, indexed by the parity of its row and of its column.
CELL_PASSES = {CELL_SIDE: ((0, 2), (2, 1)), COARSE_CELL_SIDE: ((0, 1), (1, 0))}
KERNEL_UNITS = 64
KERNEL_BASE_WEIGHT, SAME_FREQUENCY_FACTOR = 10_000, 4  # the weight at distance 1; its factor at distance 0
FIRST_ACTIVITY_COMPONENT = 2  # the activity of a coarse cell excludes earlier components

# The key is (cell side, is second layer, is not first band). Each pass has five weights in units of 1/1024:
# for the cell's earlier bands, the earlier bands and the current band of its 3 × 3 neighborhood, the first
# layer, and a constant. benchmarks/fit_contexts.py fitted them to photographs.
type ContextWeights = Mapping[tuple[int, bool, bool], Sequence[Sequence[int]]]
CONTEXT_WEIGHTS: ContextWeights = {
    (CELL_SIDE, False, False): [[33, 1, 0, 0, 0], [7, 0, 118, 0, 0], [6, 0, 216, 0, 5]],
    (CELL_SIDE, False, True): [[302, 40, 0, 0, 0], [363, 12, 56, 0, 0], [306, 8, 99, 0, 0]],
    (CELL_SIDE, True, False): [[11, 0, 0, 48, 0], [2, 0, 82, 11, 0], [2, 0, 166, 22, 0]],
    (CELL_SIDE, True, True): [[158, 22, 0, 0, 0], [197, 1, 36, 0, 0], [159, 1, 96, 0, 0]],
    (COARSE_CELL_SIDE, False, False): [[4, 1, 0, 0, 9739], [3, 0, 258, 0, 40]],
    (COARSE_CELL_SIDE, False, True): [[350, 33, 0, 0, 0], [290, 4, 129, 0, 0]],
    (COARSE_CELL_SIDE, True, False): [[6, 0, 0, 174, 0], [1, 0, 214, 36, 0]],
    (COARSE_CELL_SIDE, True, True): [[329, 18, 0, 13, 0], [272, 1, 115, 7, 0]],
}

# The patch method: perceptual coding

MAX_MIXED_FRAMES = 16
# The frequencies, in cycles per pixel, at which a file stores each plane's step, and their masking exponents.
KNOT_FREQUENCIES = (1 / 128, 1 / 48, 1 / 24, 1 / 12, 1 / 6, 1 / 3, 3 / 5)
MASKING_POWERS = (1.0, 1.0, 1.0, 1.0, 0.85, 0.7, 0.7)
FREQUENCY_OFFSET = 0.25  # added to a component's index along each axis, to approximate its center frequency
KNOT_UNITS, MASKING_UNITS = 16, 3  # per octave
MAX_STEP_OCTAVES = 16  # for knots and for masking

# Deringing: the gradient, in steps per octave of masking, at which diffusion stops; an offset to the masking;
# and the diffusion rate of a small gradient. They are fitted to SSIMULACRA2 and reduce file size by 1.5%.
DERINGING_SLOPE, DERINGING_OFFSET, DERINGING_RATE = 1.5, 0.125, 0.125

# JPEG XL's XYB color space: the cone absorbance matrix for linear sRGB, and the bias before the cube root.
ABSORBANCE = ((0.3, 0.622, 0.078), (0.23, 0.692, 0.078), (0.243423, 0.204767, 0.55181))
ABSORBANCE_BIAS = 0.003793
SRGB_SLOPE, SRGB_KNEE, SRGB_GAMMA, SRGB_OFFSET = 12.92, 0.0031308, 2.4, 0.055  # IEC 61966-2-1

# The patch method: the restoration filter

FILTER_OFFSETS = ((0, 1), (1, 0), (1, 1), (1, -1), (0, 3), (3, 0))  # more taps save under 0.3% of a file
FILTER_SHAPE = (len(FILTER_OFFSETS), 2, 3)  # weight axes: offset, unclipped or clipped, power of alignment
FILTER_UNITS = 256
FILTER_BLOCK_SIDE = 4  # the samples of a block have the same weights
FILTER_CLIP = 0.25  # in steps; a larger gradient is an edge rather than ringing
FILTER_FLAT_ENERGY = 0.125  # in steps²; a block with less gradient energy has no dominant direction

# The stack method: levels

MAX_STACK_SAMPLES = 1 << 23  # per chunk
INTEGER_LEVELS, TABLE_LEVELS, GRID_LEVELS = range(3)  # the kinds of mapping from levels to samples
LEVEL_BITS = 44  # levels are less than 2⁴⁴, so that their weighted sums fit in 64 bits
INT32_LEVEL_LIMIT = 1 << 21  # with fewer levels, the arithmetic uses int32
FRACTION_BITS = 3  # one integer unit is 2³ levels when fractional predictions matter

# The stack method: the transform

KLT, PLANAR, SEPARABLE, SPATIAL = range(4)
# For each kind of transform, the axes of its wavelet pyramids, in analysis order.
PYRAMID_AXES: dict[int, list[tuple[int, ...]]] = {
    KLT: [(1, 2)],
    PLANAR: [(1, 2)],
    SEPARABLE: [(0,), (1, 2)],
    SPATIAL: [(0, 1, 2)],
}
MAX_KLT_PLANES = 1024
COEFFICIENT_UNITS = 64  # per step
FLOAT32_COEFFICIENT_LIMIT = 1 << 15  # if all coefficients are smaller, the lifting sums are exact in float32
VECTOR_BITS = 16  # fractional bits of the entries of a KLT vector
MAX_PLANE_MAGNITUDE = 1 << 27  # KLT planes are clipped to this, so that no dot product exceeds 2⁵³
MIN_SPLIT_LENGTH = 9  # a shorter axis is not transformed
# Daubechies and Sweldens' lifting steps of the CDF 9/7 wavelet, in units of 2⁻¹⁴ and in analysis order.
# The gains of the low and the high band give the synthesis functions approximately unit norm.
LIFTING_UNITS = 1 << 14
LIFTING_WEIGHTS = (-25987, -868, 14466, 7266)
BAND_GAINS = (14376, 18465)

# The stack method: passes

PHASES = ((0, 0), (1, 1), (0, 1), (1, 0))  # the order of the passes over each 2 × 2 cell
MAX_TIER_CELLS = 1 << 16  # a larger tier is split, so that its arrays fit in the CPU cache
MAX_DEPTH, MAX_MERGE = 10, 6
PREDICTOR_BITS = 6  # fractional bits of the predictor weights
MAX_PREDICTOR_WEIGHT, MAX_CONTEXT_ROOT = 255, 63  # a context weight is stored as its square root
UNIT_PRIOR_ROOT = 16  # the root that gives the prior a weight of 1
MIN_PRIOR, MAX_PRIOR = -32, 90  # in half octaves
MIN_SCALE_PRIOR = -4  # magnitudes are relative to their layer's prior, or to this if the prior is smaller
RELATIVE_BITS = 4  # fractional bits of a relative magnitude
MAX_RELATIVE_MAGNITUDE = 4095
EXPECTED_BITS = 14  # fractional bits of an expected magnitude, which is relative to the prior
CLASS_ORIGIN, OCTAVE_CLASS_COUNT = -26, 11  # in half octaves; the first 11 classes span one octave each

# The stack method: queues

QUEUE_CLASS_COUNT = 64
QUEUE_TOKEN_COUNT = 64  # the last token indicates that the remainder of the value is stored separately
MAX_SHIFT = 48
