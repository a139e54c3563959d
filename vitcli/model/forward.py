"""The forward pass: patches, blocks, pooling, head.

Axes: N images, C channels, M patches of side P, T tokens, D features.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitcli.model.layers import (
    Watcher,
    activate,
    attend,
    linear,
    normalise,
    optional_linear,
    optional_norm,
)
from vitcli.model.merging import Merger
from vitcli.model.rotary import Rotation
from vitcli.model.weights import Block, Weights
from vitcli.spec import Architecture, Encoder, Pooling, Preprocessing

# The head reads only these leading tokens, so the last block computes no others.
TOKENS_READ = {Pooling.CLASS_TOKEN: 1, Pooling.TWO_TOKENS: 2}


def forward(
    images: Tensor,
    weights: Weights,
    architecture: Architecture,
    kept_patches: Sequence[int] = (),
    watch: Watcher | None = None,
) -> tuple[Tensor, Tensor]:
    """Logits, (N, classes), and the embedding that the head reads. No head gives no columns."""
    tokens = linear(cut_patches(images, architecture.patch), weights.patch) + weights.positions
    if architecture.prefix_tokens:
        tokens = torch.cat([weights.prefix.expand(tokens.shape[0], -1, -1), tokens], 1)
    tokens = optional_norm(tokens, weights.early_norm, architecture.encoder.eps)
    return from_tokens(tokens, images.shape[2:], weights, architecture, kept_patches, watch)


def from_tokens(
    tokens: Tensor,
    size: Sequence[int],
    weights: Weights,
    architecture: Architecture,
    kept_patches: Sequence[int] = (),
    watch: Watcher | None = None,
) -> tuple[Tensor, Tensor]:
    """The rest of `forward`, for the (N, T, D) tokens of images of this height and width."""
    encoder = architecture.encoder
    rows, columns = (int(side) // architecture.patch for side in size)
    rotation = Rotation(architecture, (rows, columns), tokens) if architecture.rotary else None
    merger = Merger(architecture, kept_patches, rotation) if kept_patches else None
    for index, block in enumerate(weights.blocks):
        needed = TOKENS_READ.get(architecture.pooling) if index == encoder.depth - 1 else None
        tokens = run_block(
            tokens, block, encoder, needed=needed, rotation=rotation, merger=merger, watch=watch
        )

    embedding = pool(tokens, weights, architecture, merger, watch)
    embedding = optional_norm(embedding, weights.pooled_norm, encoder.eps)
    if weights.projection is not None:
        embedding = linear(embedding, weights.projection)
    logits = embedding[:, :0] if weights.head is None else linear(embedding, weights.head)
    return logits, embedding


def cut_patches(images: Tensor, side: int) -> Tensor:
    """(N, M, C*P*P): patches in row order, each flattened by channel, row, column."""
    channels, height, width = map(int, images.shape[1:])
    rows, columns = height // side, width // side
    if (rows * side, columns * side) != (height, width):  # as a convolution would
        images = images[:, :, : rows * side, : columns * side]
    grid = images.reshape(-1, channels, rows, side, columns, side)
    return grid.permute(0, 2, 4, 1, 3, 5).reshape(-1, rows * columns, channels * side * side)


def run_block(
    tokens: Tensor,
    block: Block,
    encoder: Encoder,
    *,
    needed: int | None = None,
    mask: Tensor | None = None,
    rotation: Rotation | None = None,
    merger: Merger | None = None,
    watch: Watcher | None = None,
) -> Tensor:
    """Every token is attended to. Only the first `needed`, or those a merger leaves, go on."""
    h = normalise(tokens, encoder.eps)
    read = optional_linear(h, block.before_attention)
    k, v = linear(read, block.key), linear(read, block.value)
    k = rotation.turn(k) if rotation else k
    bias = merger.size_bias() if merger else mask
    if needed:
        tokens, read = tokens[:, :needed], read[:, :needed]
    elif merger:
        tokens, read = merger.reduce(tokens, h, read, k, block)
    q = linear(read, block.query)
    q = rotation.turn(q) if rotation else q
    attended = attend(q, k, v, encoder.num_heads, bias, watch)
    attended = normalise(attended, encoder.eps) if encoder.norms_attended else attended
    y = tokens + optional_linear(linear(attended, block.out), block.after_out)
    return y + feed_forward(y, block, encoder)


def feed_forward(y: Tensor, block: Block, encoder: Encoder) -> Tensor:
    read = optional_linear(normalise(y, encoder.eps), block.before_up)
    hidden = activate(linear(read, block.up), encoder.activation)
    hidden = normalise(hidden, encoder.eps) if encoder.norms_hidden else hidden
    return optional_linear(linear(hidden, block.down), block.after_down)


def pool(
    tokens: Tensor,
    weights: Weights,
    architecture: Architecture,
    merger: Merger | None,
    watch: Watcher | None,
) -> Tensor:
    encoder, prefix = architecture.encoder, architecture.prefix_tokens
    tokens = optional_norm(tokens, weights.final_norm, encoder.eps)
    if read := TOKENS_READ.get(architecture.pooling):
        return tokens[:, :read].flatten(1)
    if architecture.pooling == Pooling.ATTENTION_OVER_ALL:
        prefix = 0
    if architecture.pooling == Pooling.ALL_TOKENS:
        return tokens.flatten(1)
    patches = tokens[:, prefix:]
    if architecture.pooling in (Pooling.ATTENTION, Pooling.ATTENTION_OVER_ALL):
        block, probe = weights.pool, weights.probe
        assert block is not None and probe is not None
        q = linear(probe, block.query).expand(tokens.shape[0], -1, -1)
        k, v = linear(patches, block.key), linear(patches, block.value)
        bias = merger.size_bias(prefix) if merger else None
        heads = architecture.pool_heads or encoder.num_heads
        y = linear(attend(q, k, v, heads, bias, watch), block.out)
        return (y + feed_forward(y, block, encoder))[:, 0]
    mean = merger.mean(patches) if merger else patches.mean(1)
    return mean if architecture.pooling == Pooling.MEAN else torch.cat([tokens[:, 0], mean], -1)


def normalise_pixels(pixels: Tensor, preprocessing: Preprocessing, dtype: torch.dtype) -> Tensor:
    """8-bit (N, H, W, C) to the model's (N, C, H, W). Floats are in that form already."""
    if pixels.is_floating_point():
        return pixels.to(dtype)
    # Only CUDA has read a temporary by the time that a non-blocking copy of it returns.
    may_overlap = pixels.is_cuda
    mean, std = (
        torch.tensor(values, dtype=dtype).to(pixels.device, non_blocking=may_overlap)[:, None, None]
        for values in (preprocessing.mean, preprocessing.std)
    )
    return (pixels.permute(0, 3, 1, 2).to(dtype) * preprocessing.rescale - mean) / std
