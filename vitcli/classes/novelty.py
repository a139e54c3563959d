"""Telling pictures that are among a model's training data, or unlike it.

Embeddings are centred, and damped along the directions in which one class varies by itself
(lighting, background). A picture is unknown if it then points at no class's centre.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from vitcli.spec import KnownRegion
from vitcli.vectors import Array, dot_rows, unit_length

DAMPED_DIRECTIONS = 48
# Damping treats this many times the mean variance as present in every direction.
SHRINKAGE = 3.0
KNOWN_SHARE_REJECTED = 0.05
ROWS_AT_ONCE = 4096
PREFIX_BYTES = 8


class Novelty:
    def __init__(self, region: KnownRegion) -> None:
        self.mean = np.frombuffer(region.mean, "<f4")
        self.directions = np.frombuffer(region.directions, "<f4").reshape(-1, len(self.mean))
        self.centres = np.frombuffer(region.centres, "<f4").reshape(-1, len(self.mean))
        self.min_similarity = region.min_similarity

    def is_unknown(self, embedding: Array) -> bool:
        return self.similarity(embedding) < self.min_similarity

    def similarity(self, embedding: Array) -> float:
        return float(dot_rows(self.centres, self.direction(embedding)).max())

    def direction(self, embedding: Array) -> Array:
        centred = embedding - self.mean
        return unit_length(
            centred - dot_rows(self.directions.T, dot_rows(self.directions, centred))
        )


class TrainedOn:
    """Whether a picture is one of those that taught a model, by its digest."""

    def __init__(self, prefixes: bytes) -> None:
        starts = range(0, len(prefixes), PREFIX_BYTES)
        self._prefixes = {prefixes[at : at + PREFIX_BYTES] for at in starts}

    def __contains__(self, digest: str) -> bool:
        return bytes.fromhex(digest)[:PREFIX_BYTES] in self._prefixes

    def with_also(self, digests: Iterable[str]) -> bytes:
        return b"".join(sorted(self._prefixes | {bytes.fromhex(d)[:PREFIX_BYTES] for d in digests}))


def within_class_axes(
    embeddings: Array, targets: Array, shrinkage: float = SHRINKAGE
) -> tuple[Array, Array]:
    """Axes of variation within classes, as rows and largest first, and how to damp each."""
    means = _class_sums(embeddings, targets) / np.bincount(targets)[:, None]
    covariance = np.zeros((embeddings.shape[1],) * 2)
    for at in range(0, len(embeddings), ROWS_AT_ONCE):
        residuals = embeddings[at : at + ROWS_AT_ONCE] - means[targets[at : at + ROWS_AT_ONCE]]
        covariance += residuals.T @ residuals
    variances, axes = np.linalg.eigh(covariance)
    floor = shrinkage * variances.mean() + 1e-12
    return axes.T[::-1], np.sqrt(floor / (variances[::-1].clip(0) + floor))


def fit_known_region(embeddings: Array, targets: Array) -> KnownRegion:
    """It takes in every picture until `bounded` has set its edge."""
    axes, factors = within_class_axes(embeddings, targets)
    directions = (axes * np.sqrt(1 - factors)[:, None])[:DAMPED_DIRECTIONS]
    region = KnownRegion(_encode(embeddings.mean(0)), _encode(directions), b"", -1.0)
    pointing = np.stack(list(map(Novelty(region).direction, embeddings)))
    return replace(region, centres=_encode(unit_length(_class_sums(pointing, targets))))


def bounded(region: KnownRegion, held_out: list[float]) -> KnownRegion:
    """With its edge set by the similarities of pictures that had no part in their centres."""
    # Weibull's rule is the one that leaves that share of *new* pictures outside.
    edge = np.quantile(held_out, KNOWN_SHARE_REJECTED, method="weibull")
    return replace(region, min_similarity=float(edge))


def _class_sums(rows: Array, targets: Array) -> Array:
    members = np.split(np.argsort(targets, kind="stable"), np.bincount(targets).cumsum()[:-1])
    return np.stack([rows[indices].sum(0, float) for indices in members])


def _encode(rows: Array) -> bytes:
    return rows.astype("<f4").tobytes()
