import numpy as np
import pytest
from PIL import Image

from fal_flower.data.image_arrays import resized


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("shape", [(100, 3, 32, 32), (4, 1, 9, 28), (2, 3, 600, 16)])
def test_resizing_in_bulk_equals_pillow_image_by_image(dtype, shape):
    pixels = np.random.default_rng(0).random(shape)
    pixels = (pixels * (255 if dtype == np.uint8 else 1)).astype(dtype)
    result = resized(pixels, 16)
    for plane in np.ndindex(shape[:2]):
        alone = Image.fromarray(pixels[plane]).resize((16, 16), Image.Resampling.BILINEAR)
        assert (result[plane] == np.asarray(alone)).all()
