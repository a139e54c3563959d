"""Token-merging schedules of a given shape and cost."""

from dataclasses import dataclass

from vitcli.spec import ModelSpec

Schedule = tuple[int, ...]

FEWEST_PATCHES = 4
MERGES = 6


@dataclass(frozen=True)
class Shape:
    start: float
    """The share of the depth at which merging may begin; a high cost puts it off."""
    decay: float
    """The share of patches that each later merge keeps."""


SHAPES = (Shape(2 / 12, 0.66), Shape(2 / 12, 0.85))


def relative_cost(schedule: Schedule, spec: ModelSpec) -> float:
    """Tokens through the blocks' products. A merging block makes keys and values for all."""
    entering = (spec.num_patches, *schedule[:-1])
    tokens = sum(
        before / 6 + after * 5 / 6 for before, after in zip(entering, schedule, strict=True)
    )
    return tokens / (len(schedule) * spec.num_patches)


def schedule_for(shape: Shape, cost: float, spec: ModelSpec) -> Schedule:
    """The schedule of that shape whose relative cost is nearest to `cost`."""
    depth, patches = spec.architecture.encoder.depth, spec.num_patches
    start, spacing = round(shape.start * depth), max(1, round(depth / MERGES))

    def keeping(first_share: float) -> Schedule:
        shares = (
            1
            if block < start
            else min(1, first_share * shape.decay ** ((block - start) // spacing))
            for block in range(depth)
        )
        kept = [min(patches, max(FEWEST_PATCHES, round(share * patches))) for share in shares]
        return tuple(kept)

    options = (keeping(0.05 * 1.02**step) for step in range(240))
    return min(options, key=lambda schedule: abs(relative_cost(schedule, spec) - cost))
