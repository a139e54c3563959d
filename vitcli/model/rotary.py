"""Rotary positions: queries and keys are turned by angles that grow with row and column.

Feature i of a head's first half and feature i of its second half turn as a pair. Half of the pairs
follow the row and then half the column. Loading puts every family's features in that order.
"""

import torch
from torch import Tensor

from vitcli.spec import Architecture, Size


class Rotation:
    """Follows one batch through the blocks."""

    def __init__(self, architecture: Architecture, grid: Size, like: Tensor) -> None:
        rotary, encoder = architecture.rotary, architecture.encoder
        assert rotary is not None
        self.prefix, self.num_heads = architecture.prefix_tokens, encoder.num_heads

        def steps(count: int) -> Tensor:
            return torch.arange(count, dtype=like.dtype, device=like.device)

        waves = encoder.width // encoder.num_heads // 4
        frequencies = rotary.base ** (-steps(waves) / waves)
        rows, columns = (
            rotary.start + (steps(count) + rotary.offset) / count * span
            for count, span in zip(grid, rotary.span, strict=True)
        )
        places = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), -1).reshape(-1, 2, 1)
        angles = (places * frequencies).flatten(1)  # (M, pairs)
        angles = torch.cat([angles.new_zeros(self.prefix, 2 * waves), angles])
        cos, sin = angles.cos(), angles.sin()
        self.turns = torch.cat([cos, cos, -sin, sin], -1)[None]  # (1 or N, T, 4 * pairs)

    def turn(self, x: Tensor) -> Tensor:
        """Queries or keys, (N, T, D), of all tokens or of the leading ones."""
        cos, sin = torch.unflatten(self.turns[:, : int(x.shape[1])], -1, (1, 4, -1)).chunk(2, -2)
        halves = torch.unflatten(x, -1, (self.num_heads, 2, -1))
        # Written with slices and `cat`, OpenVINO fuses this into a kernel that mixes up the axes.
        return (halves * cos + halves.flip(-2) * sin).flatten(2).to(x.dtype)

    def merge(self, shares: Tensor) -> None:
        """A merged token takes its members' mean turn, so waves on which they differ fade."""
        prefix = self.turns[:, : self.prefix].expand(shares.shape[0], -1, -1)
        merged = shares @ self.turns[:, self.prefix :]
        self.turns = torch.cat([prefix, merged], 1) if self.prefix else merged
