"""Near-duplicates: pictures with the same labels that are far closer than such pictures are."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from vitcli.training.examples import Example
from vitcli.vectors import Array

# Squared distances, as shares of the usual one within a class.
COPY, SAME_SCENE = 0.15, 0.55
# Chains of similar pictures would otherwise swallow a whole class.
SHARE_OF_COPIES, SHARE_OF_SCENE, LARGEST_SCENE = 0.8, 0.34, 32
NEIGHBOURS = 10
COMPARED_AT_ONCE, PARTITIONS = 1024, 3

Groups = Mapping[str, str]
"""From a picture's digest to that of one picture of its group. Those not named stand alone."""


def near_duplicates(examples: list[Example], vectors: Mapping[str, Array]) -> Groups:
    by_labels = defaultdict(list)
    for example in sorted(examples, key=lambda example: example.digest):
        by_labels[example.labels].append(example.digest)
    classes = [digests for digests in by_labels.values() if len(digests) > 2]
    if not classes:
        return {}

    def rows(digests: list[str]) -> Array:
        return np.stack([vectors[digest] for digest in digests]).astype("f4")

    spread = rows([digest for digests in classes for digest in digests]).std(0).clip(1e-6)
    scatter = sum((rows(digests) / spread).var(0).sum() * len(digests) for digests in classes)
    usual = max(2 * scatter / sum(len(digests) - 1 for digests in classes), 1e-12)
    groups: dict[str, str] = {}
    for digests in classes:
        points = rows(digests) / spread
        leaders = _joined((points - points.mean(0)) / np.float32(usual**0.5))
        groups |= {digest: digests[leader] for digest, leader in zip(digests, leaders, strict=True)}
    return groups


def _joined(points: Array) -> list[int]:
    """Each point's leader, after joining the closest pairs first.

    A scene stands apart. Groups that run into an overlong chain are only a crowded part of
    their class, and grow no further.
    """
    leaders, sizes = list(range(len(points))), [1] * len(points)
    closed: set[int] = set()
    largest_scene = min(LARGEST_SCENE, SHARE_OF_SCENE * len(points))

    def leader(point: int) -> int:
        while leaders[point] != point:
            point = leaders[point]
        return point

    for distance, *pair in sorted(_close_pairs(points)):
        small, large = sorted(map(leader, pair), key=sizes.__getitem__)
        limit = SHARE_OF_COPIES * len(points) if distance < COPY else largest_scene
        if small == large:
            continue
        if sizes[small] + sizes[large] > limit or not closed.isdisjoint((small, large)):
            closed |= {small, large}
        else:
            leaders[small] = large
            sizes[large] += sizes[small]
    return list(map(leader, range(len(points))))


def _close_pairs(points: Array) -> Iterator[tuple[float, int, int]]:
    chance = np.random.default_rng(0)
    # A cut may part two close points, so a class that is cut up is cut up in several ways.
    for _ in range(PARTITIONS if len(points) > COMPARED_AT_ONCE else 1):
        for part in _parts(points, np.arange(len(points)), chance):
            rows = points[part]
            squares = (rows**2).sum(1)
            distances = squares[:, None] + squares - 2 * rows @ rows.T
            # Looking only at earlier points also ties a crowd of equal copies together.
            distances[np.triu_indices(len(part))] = np.inf
            count = min(NEIGHBOURS, len(part) - 1)
            nearest = distances.argpartition(count, 1)[:, :count]
            found = np.take_along_axis(distances, nearest, 1)
            close = found < SAME_SCENE
            pairs = found[close], part[close.nonzero()[0]], part[nearest[close]]
            yield from zip(*(column.tolist() for column in pairs), strict=True)


def _parts(points: Array, indices: Array, chance: np.random.Generator) -> Iterator[Array]:
    """Halved along lines through two of its points, so that the work grows with n log n."""
    if len(indices) <= COMPARED_AT_ONCE:
        yield indices
        return
    first, second = points[chance.choice(indices, 2, replace=False)]
    for half in np.array_split(indices[np.argsort(points[indices] @ (first - second))], 2):
        yield from _parts(points, half, chance)
