"""What every engine is, and the stages of an optimised model, which all of them share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vitcli.engines.cores import usable_cores
from vitcli.spec import ModelSpec, Precision, Stage
from vitcli.vectors import Array


class Outputs(NamedTuple):
    logits: Array  # (N, classes); no columns without a head
    embeddings: Array  # (N, width)

    def rows(self, which: int | slice | Array) -> "Outputs":
        return Outputs(self.logits[which], self.embeddings[which])


@dataclass(frozen=True)
class EngineOptions:
    device: str = "auto"
    precision: Precision | None = None
    batch_size: int | None = None
    threads: int | None = None
    compile: bool = True
    low_latency: bool = False
    """Put every core on one picture, where there is no second one to work on."""

    @property
    def cores(self) -> int:
        return self.threads or usable_cores()


class Engine(ABC):
    """Safe to call from several threads."""

    batch_size: int

    def __init__(self, spec: ModelSpec, options: EngineOptions) -> None:
        self.spec = spec
        self.stages = (*spec.stages, Stage()) if spec.promise or not spec.stages else spec.stages
        self.precision = options.precision or spec.precision
        self.threads = options.cores
        # One more than the cores decodes while the others wait for the disk or the GIL.
        self.workers = options.threads or self.threads + 1

    @abstractmethod
    def run_stage(self, pixels: Array, stage: int) -> Outputs:
        """`pixels` is uint8 (N, H, W, C), or floats (N, C, H, W) that are already normalised."""

    def rows_of(self, stage: int) -> int:
        """How many pictures that stage best takes at once."""
        return self.batch_size

    def run(self, pixels: Array) -> Outputs:
        """Without checks: the exact answers where there are any, else by fixed margins."""
        if self.spec.promise:
            return self.run_stage(pixels, len(self.stages) - 1)
        outputs = self.run_stage(pixels, 0)
        unsure = np.arange(len(pixels))
        for index, stage in enumerate(self.stages[:-1], 1):
            unsure = unsure[top_two_margin(outputs.logits[unsure]) < stage.min_margin]
            if not len(unsure):
                break
            outputs.logits[unsure], outputs.embeddings[unsure] = self.run_stage(
                pixels[unsure], index
            )
        return outputs


def top_two_margin(logits: Array) -> Array:
    best_two = np.partition(logits, -2, axis=1)[:, -2:]
    return np.asarray(best_two[:, 1] - best_two[:, 0])


def joined(parts: Sequence[Outputs]) -> Outputs:
    return parts[0] if len(parts) == 1 else Outputs(*map(np.concatenate, zip(*parts, strict=True)))


def batch_size_for(spec: ModelSpec, operations: float, largest: int) -> int:
    """How many pictures make about that many multiplications, with a charge for each pixel."""
    encoder, tokens = spec.architecture.encoder, spec.num_patches + 1
    per_picture = (encoder.depth + 1) * tokens * encoder.width * (12 * encoder.width + 2 * tokens)
    per_picture += 250 * spec.num_patches * spec.architecture.patch**2
    return int(np.clip(operations // per_picture, 1, largest))
