"""From any pixel format of 8 bits to the sRGB that a viewer shows."""

import io
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

PROFILE_SPACES = {"RGB": "RGB ", "L": "GRAY", "CMYK": "CMYK"}


def to_srgb(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """The colours as L or RGB, and the alpha channel if there is one."""
    profile = image.info.get("icc_profile")
    alpha = None
    if image.has_transparency_data:
        is_grey = image.mode in ("1", "L", "LA", "La")
        image = image.convert("LA" if is_grey else "RGBA")
        image, alpha = image.convert("L" if is_grey else "RGB"), image.getchannel("A")
    if image.mode not in ("L", "RGB", "CMYK", "LAB"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    if image.mode == "LAB":
        return _from_lab().apply(image), alpha
    if isinstance(profile, bytes) and (transform := _from_profile(profile, image.mode)):
        return transform.apply(image), alpha
    return image.convert("RGB") if image.mode == "CMYK" else image, alpha


def over_white(colours: Image.Image, alpha: Image.Image | None) -> Image.Image:
    if alpha is None:
        return colours
    page = Image.new(colours.mode, colours.size, "white")
    page.paste(colours, mask=alpha)
    return page


@lru_cache(maxsize=1)
def _from_lab() -> "ImageCmsTransform":
    from PIL import ImageCms

    lab, srgb = ImageCms.createProfile("LAB"), ImageCms.createProfile("sRGB")
    return ImageCms.buildTransform(lab, srgb, "LAB", "RGB", flags=ImageCms.Flags.NOCACHE)


@lru_cache(maxsize=32)
def _from_profile(content: bytes, mode: str) -> "ImageCmsTransform | None":
    """None for sRGB, and for a damaged or mismatched profile, which viewers also ignore."""
    from PIL import ImageCms

    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
        if profile.profile.xcolor_space != PROFILE_SPACES[mode]:
            return None
        # Without its one-pixel cache a transform can be shared between threads.
        transform = ImageCms.buildTransform(
            profile, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    if mode == "CMYK":
        return transform
    # sRGB profiles go by many names, so recognise them by what they do.
    cube = (np.indices((16, 16, 16)).reshape(3, 64, 64).T * 17).astype(np.uint8)
    probe = Image.fromarray(cube).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
