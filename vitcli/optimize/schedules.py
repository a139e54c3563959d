"""Token-merging schedules of a given cost."""

from vitcli.spec import ModelSpec

Schedule = tuple[int, ...]

FEWEST_PATCHES = 4
# Where merges may stand, in twelfths of the depth: the first blocks have to see every patch, and
# in the last ones a merge costs nearly what it saves, so two are made as one.
MERGES_AT = (2, 3, 4, 5, 6, 7, 8, 10, 10)
KEPT_BY_A_MERGE = 0.73
# A first merge that would keep more than this is not worth its own work.
MOST_KEPT = 0.85


def relative_cost(schedule: Schedule, spec: ModelSpec) -> float:
    """Tokens through the blocks' products. A merging block makes keys and values for all."""
    entering = (spec.num_patches, *schedule[:-1])
    tokens = sum(
        before / 6 + after * 5 / 6 for before, after in zip(entering, schedule, strict=True)
    )
    return tokens / (len(schedule) * spec.num_patches)


def schedule_for(cost: float, spec: ModelSpec) -> Schedule:
    """The schedule whose relative cost is nearest to `cost`. A high one puts merging off."""
    depth, patches = spec.architecture.encoder.depth, spec.num_patches
    merges = [sum(round(at * depth / 12) <= block for at in MERGES_AT) for block in range(depth)]

    def keeping(scale: float) -> Schedule:
        wanted = (scale * KEPT_BY_A_MERGE**count if count else 1 for count in merges)
        shares = (share if share <= MOST_KEPT else 1 for share in wanted)
        return tuple(min(patches, max(FEWEST_PATCHES, round(share * patches))) for share in shares)

    options = (keeping(0.1 * 1.02**step) for step in range(260))
    return min(options, key=lambda schedule: abs(relative_cost(schedule, spec) - cost))
