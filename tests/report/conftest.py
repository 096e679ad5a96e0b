import numpy as np
import pytest

from imgsvd import Picture

IMAGE_VARIANTS = {
    "color": lambda pixels: pixels,
    "gray": lambda pixels: pixels[..., 1],
    "alpha": lambda pixels: np.dstack(
        [pixels, np.where(np.arange(pixels.shape[1]) < 20, 0, 255) * np.ones_like(pixels[..., 0])]
    ).astype(np.uint8),
    "16-bit": lambda pixels: pixels.astype(np.uint16) * 16 + 30000,
    "float": lambda pixels: (pixels[..., 0] * 1e-9).astype(np.float32),
    "bands": lambda pixels: Picture(np.dstack([pixels, pixels[::-1]]).astype(np.int16) * 2 - 100),
    "stack": lambda pixels: Picture(np.stack([pixels, pixels[::-1]]), is_stack=True),
}


@pytest.fixture(params=IMAGE_VARIANTS)
def picture_variant(request, thumbnail):
    image = IMAGE_VARIANTS[request.param](thumbnail)
    return image if isinstance(image, Picture) else Picture(image)
