"""The text tower of CLIP and SigLIP, through the same blocks as pictures."""

import math

import torch
from torch import Tensor

from vitcli.model.forward import run_block
from vitcli.model.layers import linear, optional_norm
from vitcli.model.weights import block_named, linear_named, norm_named
from vitcli.spec import Encoder
from vitcli.vectors import Tensors


def encode_text(ids: Tensor, tensors: Tensors, encoder: Encoder, end_id: int) -> Tensor:
    """Embeddings of token ids, (N, T), that are padded to the tower's full length."""
    count, length = ids.shape
    read_at, mask = torch.full((count,), length - 1), None
    if encoder.causal:
        # The first end token is read, and it cannot see what follows it.
        read_at = (ids == end_id).int().argmax(1)
        length = int(read_at.max()) + 1
        mask = torch.full((length, length), -math.inf).triu(1)
    tokens = tensors["vocabulary"][ids[:, :length]] + tensors["positions"][:length]
    for index in range(encoder.depth):
        tokens = run_block(tokens, block_named(tensors, f"blocks.{index}"), encoder, mask=mask)
    final = tokens[torch.arange(count), read_at]
    final = optional_norm(final, norm_named(tensors, "final_norm"), encoder.eps)
    return linear(final, linear_named(tensors, "projection"))
