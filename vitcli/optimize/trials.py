"""Running one candidate stage on the search pictures, with every core busy."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from vitcli.checkpoints import Checkpoint
from vitcli.engines import Engine, LoadedModel, Outputs, open_engine
from vitcli.engines.choosing import uses_openvino
from vitcli.engines.engine import joined
from vitcli.progress import Progress
from vitcli.spec import Form, Precision, Stage
from vitcli.vectors import Array, Tensors

BLOCKS_TIMED, PICTURES_TIMED = 2, 48


@dataclass(frozen=True)
class Trial:
    stage: Stage
    engine: Engine
    outputs: Outputs
    seconds: float
    """For one picture."""


@dataclass(frozen=True)
class Bench:
    model: LoadedModel
    floats: Tensors
    progress: Progress

    def time(self, engine: Engine, pixels: Array, description: str) -> tuple[Outputs, float]:
        """The outputs, and the seconds for one picture."""
        size = engine.batch_size
        batches = [pixels[at : at + size] for at in range(0, len(pixels), size)]
        self.progress.start(description, len(pixels))

        def timed(batch: Array) -> tuple[Outputs, float]:
            started = time.perf_counter()
            outputs = engine.run(batch)
            self.progress.advance(len(batch))
            return outputs, time.perf_counter() - started

        with ThreadPoolExecutor(engine.threads) as pool:
            parts, seconds = zip(*pool.map(timed, batches), strict=True)
        # The lower quartile leaves out the slow first runs, and what other programs took.
        return joined(parts), sorted(seconds)[len(seconds) // 4] / size / engine.threads

    def trial(self, stored: Tensors, stage: Stage, pixels: Array, description: str) -> Trial:
        self.progress.start(f"{description}: compiling")
        spec, tensors = replace(self.model.spec, stages=(stage,)), self.floats | stored
        candidate = Checkpoint(self.model.checkpoint.name, spec, (), lambda: tensors)
        engine = open_engine(candidate, self.model.options)
        return Trial(stage, engine, *self.time(engine, pixels, description))

    def fastest_form(self, int8: Tensors, pixels: Array, forms: Sequence[Form]) -> Form:
        """By timing the first blocks alone, which compile in a moment."""
        spec = self.model.spec
        depth = min(spec.architecture.encoder.depth, BLOCKS_TIMED + 1)  # the last does little
        encoder = replace(spec.architecture.encoder, depth=depth)
        spec = replace(spec, architecture=replace(spec.architecture, encoder=encoder))
        model = replace(self.model, checkpoint=replace(self.model.checkpoint, spec=spec))
        later = tuple(
            f"int8.blocks.{index}."
            for index in range(depth, self.model.spec.architecture.encoder.depth)
        )
        int8 = {name: grid for name, grid in int8.items() if not name.startswith(later)}
        short, few = replace(self, model=model), pixels[:PICTURES_TIMED]
        return min(
            forms, key=lambda form: short.trial(int8, Stage(form=form), few, "Forms").seconds
        )


def has_bfloat16(model: LoadedModel) -> bool:
    if not uses_openvino(model.options, "cpu"):
        return False
    from vitcli.engines.compiling import has_arithmetic

    return has_arithmetic(Precision.BFLOAT16)
