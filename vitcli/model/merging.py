"""Token merging, after Bolya et al., "Token Merging: Your ViT But Faster" (2023).

A patch survives by being attended to and by being unlike every patch that gets more attention.
The others join their most similar survivor. Stored schedules were measured with exactly this rule.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitcli.model.layers import attention_map, linear, normalise, optional_linear
from vitcli.model.rotary import Rotation
from vitcli.model.weights import Block
from vitcli.spec import Architecture

# Early attention says little about what will matter; it counts fully from this share of the depth.
ATTENTION_TRUSTED_FROM = 1 / 3
TINY = 1e-12


class Merger:
    """Follows one batch through the blocks."""

    def __init__(
        self,
        architecture: Architecture,
        kept_patches: Sequence[int],
        rotation: Rotation | None = None,
    ) -> None:
        self.encoder, self.prefix = architecture.encoder, architecture.prefix_tokens
        self.steps, self.rotation = enumerate(kept_patches), rotation
        self.sizes: Tensor | None = None
        """(N, T): how many patches each token stands for. None while it is one for all."""
        self.bias: Tensor | None = None

    def size_bias(self, first_token: int = 0) -> Tensor | None:
        """Added to scores, it lets a merged token draw the attention of all its patches."""
        return self.bias[..., first_token:] if first_token and self.bias is not None else self.bias

    def mean(self, patches: Tensor) -> Tensor:
        if self.sizes is None:
            return patches.mean(1)
        sizes = self.sizes[:, self.prefix :, None]
        return (patches * sizes).sum(1) / sizes.sum(1)

    def reduce(
        self, tokens: Tensor, h: Tensor, read: Tensor, k: Tensor, block: Block
    ) -> tuple[Tensor, Tensor]:
        """Fewer tokens, and what the block reads of them. `h`, `read` and `k` are of `tokens`."""
        (index, keep), prefix = next(self.steps), self.prefix
        if keep >= tokens.shape[1] - prefix:
            return tokens, read
        sizes = torch.ones_like(tokens[..., 0]) if self.sizes is None else self.sizes
        asker = linear(read[:, :1] if prefix else read.mean(1, keepdim=True), block.query)
        attention = attention_map(asker, k, self.encoder.num_heads, None).mean(1)
        trust = min(1.0, (index + 0.1) / (ATTENTION_TRUSTED_FROM * self.encoder.depth))
        importance = (sizes * (attention[:, 0] + TINY) ** trust)[:, prefix:]

        members = _group(h[:, prefix:], importance, keep)  # (N, keep, M) of 0 and 1
        shares = members * importance[:, None]
        shares = shares / shares.sum(-1, keepdim=True)
        if self.rotation:
            self.rotation.merge(shares)
        patches = tokens[:, prefix:]
        merged = shares @ patches
        # An average is shorter than its members, which would shrink its say in the residual.
        merged = merged * (
            (shares * _length(patches).transpose(1, 2)).sum(-1, keepdim=True) / _length(merged)
        )
        merged_sizes = (members * sizes[:, None, prefix:]).sum(-1)
        if prefix:
            merged = torch.cat([tokens[:, :prefix], merged], 1)
            merged_sizes = torch.cat([sizes[:, :prefix], merged_sizes], 1)
        self.sizes, self.bias = merged_sizes, merged_sizes.log()[:, None, None]
        return merged, optional_linear(normalise(merged, self.encoder.eps), block.before_attention)


def _group(h: Tensor, importance: Tensor, keep: int) -> Tensor:
    count, width, device = int(h.shape[1]), int(h.shape[2]), h.device
    similarity = h @ h.transpose(1, 2) / width  # cosines, since h has unit variance
    # Patches of a flat area tie; the ramp lets one of them count as the original.
    places = torch.arange(count, device=device)
    ranked = importance * (1 + 1e-6 * places)
    own, other = ranked[:, :, None], ranked[:, None, :]
    # bfloat16 rounds the ramp away.
    is_outranked_by = (other > own) | ((other == own) & (places > places[:, None]))
    redundancy = torch.where(is_outranked_by, similarity, -1.0).amax(-1)
    survivors = (importance * (1 - redundancy) ** 2).topk(keep, 1).indices
    # The raised diagonal keeps a survivor in its own group even beside an identical one.
    similarity = similarity + 3 * torch.eye(count, device=device)
    rows = survivors + count * torch.arange(int(h.shape[0]), device=device)[:, None]
    to_survivors = similarity.flatten(0, 1).index_select(0, rows.flatten()).reshape(-1, keep, count)
    groups = torch.arange(keep, device=device)[:, None]
    return (to_survivors.argmax(1, keepdim=True) == groups).to(h.dtype)


def _length(tokens: Tensor) -> Tensor:
    return torch.sqrt((tokens * tokens).sum(-1, keepdim=True) + TINY)
