"""What the readers of transformers and timm checkpoints share once tensors are claimed."""

from dataclasses import dataclass
from typing import Any

from vitcli.checkpoints.checkpoint import Checkpoint, TextSource
from vitcli.checkpoints.claims import Claims
from vitcli.checkpoints.settings import apply_overrides, refuse_other_architecture
from vitcli.spec import Architecture, ModelSpec, Overrides, Preprocessing, Scoring, Size, TextTower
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


def as_size(value: Any) -> Size:
    height, width = (value, value) if isinstance(value, int) else value
    if min(height, width) < 1:
        raise ValueError(f"{value} is not a size")
    return int(height), int(width)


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
    zeroed = tower.num_classes > 0 and claims.files.is_all_zero(claims.sources["head.weight"])
    text_tower, text_source = tower.text or (None, None)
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

        tensors = fold_image_tower(claims.read(), spec, tower.stored_grid, tower.antialias)
        return {k: v for k, v in tensors.items() if spec.num_classes or not k.startswith("head.")}

    return Checkpoint(
        name,
        spec,
        tuple(claims.files.pinned),
        read_tensors,
        text=text_source,
        parameters=claims.parameters(),
        origins=origins,
        why_headless=f"has {'an all-zero' if zeroed else 'no'} classifier head",
    )
