"""Choosing the grid on which each channel of a layer's input is rounded to 8 bits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vitcli.model.lossy import weight_steps
from vitcli.spec import Preprocessing

HEADROOM = 1.3
ROWS_SAMPLED = 128
TINY = 1e-12


@dataclass(frozen=True)
class InputStatistics:
    """Of each input channel, over calibration pictures."""

    low: Tensor
    high: Tensor
    total: Tensor
    total_of_squares: Tensor
    count: int

    @classmethod
    def of(cls, inputs: Tensor, earlier: "InputStatistics | None" = None) -> "InputStatistics":
        rows = inputs.flatten(0, -2).float()
        low, high, total, squares = rows.amin(0), rows.amax(0), rows.sum(0), rows.square().sum(0)
        if earlier is None:
            return cls(low, high, total, squares, len(rows))
        low, high = low.minimum(earlier.low), high.maximum(earlier.high)
        total, squares = total + earlier.total, squares + earlier.total_of_squares
        return cls(low, high, total, squares, len(rows) + earlier.count)

    @property
    def mean(self) -> Tensor:
        return self.total / self.count


def input_grid(weight: Tensor, seen: InputStatistics, range_floor: float) -> Tensor:
    """No channel's range is narrower than the `range_floor` quantile of all channels'.

    Late neurons fire only for their own classes, so a sample shows little of their range.
    """
    mean = seen.mean
    variance = (seen.total_of_squares / seen.count - mean**2).clamp(min=TINY)
    below, above = (
        HEADROOM * reach.maximum(reach.quantile(range_floor))
        for reach in (mean - seen.low, seen.high - mean)
    )
    rows = weight[:: max(1, len(weight) // ROWS_SAMPLED)]
    step = _input_steps(rows, variance, ((below + above) / 255).clamp(min=1e-8))
    # A whole shift keeps zero exact, which is where most of GELU's outputs lie.
    grid = torch.stack([mean, step, ((below - mean) / step).round()])
    # Half the bytes, wherever they hold the shift: it lies outside 0 to 255 only for a large mean.
    return grid.bfloat16() if grid[2].abs().max() <= 256 else grid


def pixel_grid(seen: InputStatistics, preprocessing: Preprocessing) -> Tensor:
    """Pixels have 8 bits already, and their own grid loses nothing."""
    mean, std = (
        torch.tensor(values).repeat_interleave(len(seen.mean) // len(values))
        for values in (preprocessing.mean, preprocessing.std)
    )
    return torch.stack([seen.mean, preprocessing.rescale / std, mean / preprocessing.rescale])


def _input_steps(weight: Tensor, variance: Tensor, finest: Tensor) -> Tensor:
    """A coarser input step makes a channel's weights larger and so more exact. Balance the two."""
    energy = weight.square().sum(0).clamp(min=TINY)
    balanced = (variance / energy) ** 0.25

    def noise(step: Tensor) -> float:
        of_weights = weight_steps(weight * step).square().sum() * (variance / step**2).sum()
        return float((step**2 * energy).sum() + of_weights)

    levels = (finest / balanced).quantile(torch.tensor([0, 0.5, 0.9, 0.99, 1]))
    return min((finest.maximum(level * balanced) for level in levels), key=noise)
