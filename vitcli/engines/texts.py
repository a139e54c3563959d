"""Running a checkpoint's text tower, compiled like its image tower where that can be."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from vitcli.checkpoints import Checkpoint
from vitcli.engines.choosing import uses_openvino
from vitcli.engines.cores import limit_torch_threads
from vitcli.engines.engine import EngineOptions
from vitcli.spec import Precision
from vitcli.vectors import Array

TOKENS_AT_ONCE = 512
SHORTEST = 16


def encode_texts(checkpoint: Checkpoint, ids: Array, end_id: int, options: EngineOptions) -> Array:
    """For each row of token ids, its embedding followed by the logits' scale and bias."""
    tower, source = checkpoint.spec.text, checkpoint.text
    assert tower and source
    if tower.encoder.causal:
        # The first end token is read, and it cannot see what follows. Few lengths, few graphs.
        longest = int((ids == end_id).argmax(1).max())
        ids = ids[:, : max(SHORTEST, 1 << longest.bit_length())]

    def function() -> Callable[..., Any]:
        from vitcli.model.text import text_function

        return text_function(source.read_tensors(), tower.encoder, end_id)

    rows = max(1, TOKENS_AT_ONCE // ids.shape[1])
    batches = [np.ascontiguousarray(ids[at : at + rows]) for at in range(0, len(ids), rows)]
    if not uses_openvino(options, "cpu"):
        import torch

        limit_torch_threads(options.threads)
        run = function()
        return np.concatenate([torch.cat(run(torch.from_numpy(b)), 1).numpy() for b in batches])
    from vitcli.engines.compiling import Compiled

    identity = (checkpoint.fingerprint, tower, end_id) if checkpoint.files else None
    example, name = np.zeros((rows, ids.shape[1]), np.int64), f"the text model of {checkpoint.name}"
    for_many = replace(options, low_latency=False)
    compiled = Compiled(name, identity, function, example, Precision.FLOAT32, for_many)
    with ThreadPoolExecutor(options.cores) as pool:
        return np.concatenate(list(pool.map(compiled, batches)))
