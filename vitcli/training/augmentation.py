"""Random changes to a training picture, fixed by a seed."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from vitcli.images.preprocessing import Loader
from vitcli.images.sources import Source
from vitcli.vectors import Array

MAX_DEGREES = 15
MIN_SIDE_KEPT = 0.75
MAX_BRIGHTNESS_CHANGE = 0.25


@dataclass(frozen=True)
class AugmentingLoader(Loader):
    kinds: tuple[str, ...] = ()
    seed: str = ""
    digests: Mapping[str, str] = field(default_factory=dict)
    """By path. Seeding from content makes a change independent of names, order and threads."""
    share: float = 1.0
    """Of the pictures that are changed."""

    def load(self, source: Source) -> Array:
        chance = random.Random(f"{self.seed} {self.digests[source.path]}")
        is_spared = self.share < 1 and chance.random() >= self.share
        return augment(super().load(source), () if is_spared else self.kinds, chance)


def augment(pixels: Array, kinds: tuple[str, ...], chance: random.Random) -> Array:
    height, width, channels = pixels.shape
    if "rotate" in kinds or "crop" in kinds:
        angle = math.radians(chance.uniform(-MAX_DEGREES, MAX_DEGREES)) if "rotate" in kinds else 0
        kept = chance.uniform(MIN_SIDE_KEPT, 1) if "crop" in kinds else 1
        x, y = (side / 2 * (1 + chance.uniform(-1, 1) * (1 - kept)) for side in (width, height))
        cos, sin = kept * math.cos(angle), kept * math.sin(angle)
        # Mirrored margins, so that a turn brings in no black corners to learn from.
        margin = max(height, width) // 4 + 1
        padded = np.pad(pixels, ((margin, margin), (margin, margin), (0, 0)), "symmetric")
        to_source = (
            *(cos, -sin, x + margin - cos * width / 2 + sin * height / 2),
            *(sin, cos, y + margin - sin * width / 2 - cos * height / 2),
        )
        image = Image.fromarray(padded[..., 0] if channels == 1 else padded).transform(
            (width, height), Image.Transform.AFFINE, to_source, Image.Resampling.BILINEAR
        )
        pixels = np.asarray(image).reshape(pixels.shape)
    if "flip" in kinds and chance.random() < 0.5:
        pixels = pixels[:, ::-1]
    if "brightness" in kinds:
        gain = 1 + chance.uniform(-MAX_BRIGHTNESS_CHANGE, MAX_BRIGHTNESS_CHANGE)
        pixels = np.minimum(np.arange(256) * gain + 0.5, 255).astype(np.uint8)[pixels]
    return pixels
