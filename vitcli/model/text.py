"""The text tower of CLIP and SigLIP, through the same blocks as pictures."""

from collections.abc import Callable

import torch
from torch import Tensor

from vitcli.model.forward import run_block
from vitcli.model.layers import linear, optional_norm
from vitcli.model.weights import block_named, linear_named, norm_named
from vitcli.spec import Encoder
from vitcli.vectors import Tensors


def text_function(
    tensors: Tensors, encoder: Encoder, end_id: int
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """From padded token ids, (N, T), to their embeddings, and the logits' scale and bias."""
    blocks = [block_named(tensors, f"blocks.{index}") for index in range(encoder.depth)]
    bias = tensors.get("logit_bias", torch.zeros(1))
    scalars = torch.cat([tensors["logit_scale"].exp().reshape(1), bias.reshape(1)])

    def encode(ids: Tensor) -> tuple[Tensor, Tensor]:
        count, length = map(int, ids.shape)
        tokens = tensors["vocabulary"][ids] + tensors["positions"][:length]
        if encoder.causal:  # the first end token is read
            mask = torch.full((length, length), -1e30).triu(1)
            for block in blocks:
                tokens = run_block(tokens, block, encoder, mask=mask)
            final = tokens[torch.arange(count), (ids == end_id).int().argmax(1)]
        else:  # the last token is read; in front, it is all that the last block computes
            tokens = tokens.flip(1)
            for block in blocks:
                tokens = run_block(
                    tokens, block, encoder, needed=1 if block is blocks[-1] else None
                )
            final = tokens[:, 0]
        final = optional_norm(final, norm_named(tensors, "final_norm"), encoder.eps)
        return linear(final, linear_named(tensors, "projection")), scalars.expand(count, -1)

    return encode
