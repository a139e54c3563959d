"""The choices that shape a training run."""

from dataclasses import dataclass, fields, replace
from typing import Literal

from vitcli.errors import UsageError

# A flip changes what a digit, a letter or a left hand is.
USUAL_AUGMENTATIONS = ("rotate", "crop", "brightness")
AUGMENTATIONS = ("flip", *USUAL_AUGMENTATIONS)


@dataclass(frozen=True)
class Recipe:
    """`None` takes the default of the kind of training; docs/training.md lists them."""

    unfreeze: int | Literal["all"] = 0
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    l1: float = 0.0
    clip: float = 1.0
    balance: bool = True
    patience: int | None = None
    augment: tuple[str, ...] = USUAL_AUGMENTATIONS
    views: int = 0
    """Augmented copies of each picture for a new head. Each costs one more pass of the backbone."""
    val_fraction: float = 0.2
    seed: int = 0

    def __post_init__(self) -> None:
        if unknown := [name for name in self.augment if name not in AUGMENTATIONS]:
            raise UsageError(
                f"--augment {unknown[0]} is unknown. Use {','.join(AUGMENTATIONS)} or none."
            )
        if not 0 < self.val_fraction < 1:
            raise UsageError(
                f"--val-fraction is {self.val_fraction}. Give a share between 0 and 1."
            )
        for field in fields(self):
            value = getattr(self, field.name)
            must_be_positive = field.name in ("epochs", "batch_size", "learning_rate", "patience")
            if isinstance(value, int | float) and not (
                value > 0 if must_be_positive else value >= 0
            ):
                raise UsageError(
                    f"--{field.name.replace('_', '-')} is {value}. Give a larger number."
                )


@dataclass(frozen=True)
class Schedule:
    """How one set of parameters is fitted."""

    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    patience: int
    label_smoothing: float = 0.0
    l2: float = 0.0
    l1: float = 0.0
    clip: float = 1.0
    seed: int = 0

    def following(self, recipe: Recipe) -> "Schedule":
        names = {field.name for field in fields(self)}
        given = {k: v for k, v in vars(recipe).items() if k in names and v is not None}
        return replace(self, **given)
