"""The CPU engine: each stage of the forward pass as a compiled function."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from vitcli.checkpoints import Checkpoint
from vitcli.engines.compiling import Compiled, has_arithmetic, is_avx2
from vitcli.engines.engine import Engine, EngineOptions, Outputs, batch_size_for
from vitcli.spec import Form, Precision, Stage
from vitcli.vectors import Array

log = logging.getLogger(__name__)


class CompiledEngine(Engine):
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        super().__init__(checkpoint.spec, options)
        self._checkpoint, self._options = checkpoint, options
        self.batch_size = options.batch_size or self.rows_of(0)
        if not has_arithmetic(self.precision):
            log.info("This CPU has no %s arithmetic; float32 is faster on it.", self.precision)
            self.precision = Precision.FLOAT32
        self._compiled: dict[tuple[bool, int], Compiled] = {}
        self._opening = threading.Lock()
        # Now, so that bad weights fail before any output, and no run stops half-way to compile.
        from_pictures = self.spec.architecture.channels <= 4
        if not self.compiled(from_pictures, 0).was_cached:
            for stage in range(1, len(self.stages)):
                self.compiled(from_pictures, stage)

    def rows_of(self, stage: int) -> int:
        """The graph's shape is fixed and a short batch pays for all of it, so it stays small."""
        form = self.stages[stage].form or Form()
        fastest = max(form.rows, batch_size_for(self.spec, 4e8, 64))
        return min(fastest, self._options.batch_size or fastest)

    def run_stage(self, pixels: Array, stage: int) -> Outputs:
        rows = self.compiled(pixels.dtype == np.uint8, stage)(pixels)
        return Outputs(rows[:, : self.spec.num_classes], rows[:, self.spec.num_classes :])

    def compiled(self, from_pictures: bool, stage: int) -> Compiled:
        if (key := (from_pictures, stage)) not in self._compiled:
            # A stage takes twice its memory while it opens, so the largest does not come last.
            if self.spec.promise and 0 < stage < (exact := len(self.stages) - 1):
                self.compiled(from_pictures, exact)
            with self._opening:
                self._compiled[key] = self._compiled.get(key) or self._open(*key)
        return self._compiled[key]

    def _open(self, from_pictures: bool, index: int) -> Compiled:
        stage, checkpoint, precision = self.stages[index], self._checkpoint, self.precision
        if stage.form and stage.form.bfloat16 and has_arithmetic(Precision.BFLOAT16):
            precision = Precision.BFLOAT16
        size, channels = self.spec.preprocessing.size, self.spec.architecture.channels
        shape = (*size, channels) if from_pictures else (channels, *size)
        example = np.zeros((self.rows_of(index), *shape), np.uint8 if from_pictures else np.float32)
        # A model in memory has no lasting identity.
        identity = (checkpoint.fingerprint, index) if checkpoint.files else None
        name = f"stage {index + 1} of " * (len(self.stages) > 1) + checkpoint.name
        make = partial(self._function, stage, precision)
        return Compiled(name, identity, make, example, precision, self._options)

    def _function(self, stage: Stage, precision: Precision) -> Callable[..., Any]:
        from vitcli.engines.network import Network
        from vitcli.engines.tracing import all_convolutions, some_convolutions

        products = None
        if stage.form.convolutions if stage.form else is_avx2() or precision == Precision.BFLOAT16:
            products = all_convolutions if precision == Precision.BFLOAT16 else some_convolutions
        network = Network(self._checkpoint, Precision.FLOAT32, "cpu", products, stage)
        return partial(network, kept_patches=stage.kept_patches)
