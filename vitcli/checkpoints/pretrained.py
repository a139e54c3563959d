"""What the readers of transformers and timm checkpoints share once tensors are claimed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vitcli.checkpoints.checkpoint import Checkpoint, TextSource
from vitcli.checkpoints.claims import Claims
from vitcli.checkpoints.settings import apply_overrides, refuse_other_architecture
from vitcli.spec import (
    Architecture,
    ModelSpec,
    Overrides,
    Preprocessing,
    Rotary,
    Scoring,
    Size,
    TextTower,
)
from vitcli.vectors import Tensors


@dataclass(frozen=True)
class Tower:
    architecture: Architecture
    stored_grid: Size
    antialias: bool
    """How the source library resizes the position grid."""
    embedding_width: int
    num_classes: int
    always_resizes: bool = False
    """Whether the source library resizes positions without being asked."""
    text: tuple[TextTower, TextSource] | None = None
    turns_neighbours: bool = False
    """Whether rotary positions pair neighbouring features, and not a head's two halves."""
    turns_columns_first: bool = False


def as_size(value: Any) -> Size:
    height, width = (value, value) if isinstance(value, int) else value
    if min(height, width) < 1:
        raise ValueError(f"{value} is not a size")
    return int(height), int(width)


def grid_of(size: Size, patch: int, stored_patches: int | None = None) -> Size:
    """That of `size`, unless the position table has the rows of another, square one."""
    grid = size[0] // patch, size[1] // patch
    if stored_patches is None or stored_patches == math.prod(grid):
        return grid
    return math.isqrt(stored_patches), math.isqrt(stored_patches)


def centred_rotary(base: float) -> Rotary:
    """DINOv3's: the centres of the patches, on an axis from -2 pi to 2 pi."""
    return Rotary(float(base), (4 * math.pi, 4 * math.pi), 0.5, -2 * math.pi)


def text_source(claims: Claims, depth: int, read_tokenizer: Callable[[], str]) -> TextSource:
    def read_tensors() -> Tensors:
        from vitcli.checkpoints.folding import fold_text_tower

        return fold_text_tower(claims.read(text=True), depth)

    return TextSource(read_tensors, read_tokenizer)


def pretrained_checkpoint(
    name: str,
    family: str,
    claims: Claims,
    tower: Tower,
    preprocessing: Preprocessing,
    labels: tuple[str, ...],
    scoring: Scoring,
    overrides: Overrides,
    origins: dict[str, str],
) -> Checkpoint:
    refuse_other_architecture(name, tower.architecture, overrides)
    encoder = tower.architecture.encoder
    if tower.architecture.rotary and encoder.width % (4 * encoder.num_heads):
        raise ValueError("rotary positions need heads whose width is a multiple of 4")
    zeroed = tower.num_classes > 0 and claims.files.is_all_zero(claims.sources["head.weight"])
    text_tower, text = tower.text or (None, None)
    spec = ModelSpec(
        family=family,
        architecture=tower.architecture,
        preprocessing=apply_overrides(preprocessing, tower.architecture, overrides, origins),
        embedding_width=tower.embedding_width,
        num_classes=0 if zeroed else tower.num_classes,
        labels=() if zeroed else labels,
        scoring=scoring,
        text=text_tower,
    )

    def read_tensors() -> Tensors:
        from vitcli.checkpoints.folding import fold_image_tower

        tensors = fold_image_tower(claims.read(), spec, tower)
        return {k: v for k, v in tensors.items() if spec.num_classes or not k.startswith("head.")}

    return Checkpoint(
        name,
        spec,
        tuple(claims.files.pinned),
        read_tensors,
        text=text,
        parameters=claims.parameters(),
        origins=origins,
        why_headless=f"has {'an all-zero' if zeroed else 'no'} classifier head",
        stored_grid=tower.stored_grid,
    )
