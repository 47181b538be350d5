"""Pictures, as people have them, to plain RGB."""

import contextlib
import struct
import warnings
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps, UnidentifiedImageError

from minimax_jax.errors import InputError
from minimax_jax.multimodal.limits import Allowance, too_many_pixels
from minimax_jax.multimodal.resizing import Size
from minimax_jax.multimodal.settings import Settings

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")

# Its warning would only come before our own refusal.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_image(
    source: BinaryIO | Image.Image, settings: Settings, allowance: Allowance
) -> UInt8[np.ndarray, "1 height width 3"]:
    """Upright, on white, and resized. Of an animation it takes the first frame."""
    with _decoding():
        image = source if isinstance(source, Image.Image) else Image.open(source, formats=_FORMATS)
        allowance.decode(image.size)
        frames = allowance.hold(settings.resized(image.size))
        image = ImageOps.exif_transpose(image)
        width, height = size = settings.resized(image.size)
        frames = frames.reshape(1, height, width, 3)
        frames[0] = resize(image, size)
    return frames


def resize(image: Image.Image, size: Size) -> UInt8[np.ndarray, "height width 3"]:
    return np.asarray(_as_rgb(image).resize(size, Image.Resampling.BICUBIC))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise InputError("its pixels are floats, whose range is unknown. Convert it to RGB")
    if image.mode.startswith("I"):
        # Pillow would clip these 16 bits to 255, and not scale them.
        values = np.asarray(image)
        grey = np.where(values == image.info.get("transparency", -1), 255, values.clip(0, 2**16 - 1) >> 8)
        image = Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise too_many_pixels() from None
    except UnidentifiedImageError:
        raise InputError("it is not a JPEG, PNG, WebP or GIF picture") from None
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError, TypeError, struct.error) as error:
        raise InputError(f"it is damaged ({error!s:.200})") from None
