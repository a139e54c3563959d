"""Static int8 for linear layers: unsigned activations scaled by channel, weights by row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vitcli.model.weights import Linear

HEADROOM = 1.3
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
    def of(cls, inputs: Tensor) -> "InputStatistics":
        rows = inputs.flatten(0, -2)
        return cls(rows.amin(0), rows.amax(0), rows.sum(0), rows.square().sum(0), len(rows))

    def __add__(self, other: "InputStatistics") -> "InputStatistics":
        return InputStatistics(
            self.low.minimum(other.low),
            self.high.maximum(other.high),
            self.total + other.total,
            self.total_of_squares + other.total_of_squares,
            self.count + other.count,
        )


def quantise(layer: Linear, seen: InputStatistics, range_floor: float) -> Linear:
    """No channel's range is narrower than the `range_floor` quantile of all channels'.

    Late neurons fire only for their own classes, so a sample shows little of their range.
    """
    weight, mean = layer.weight, seen.total / seen.count
    variance = (seen.total_of_squares / seen.count - mean**2).clamp(min=TINY)
    below, above = (
        HEADROOM * reach.maximum(reach.quantile(range_floor))
        for reach in (mean - seen.low, seen.high - mean)
    )
    step = _input_steps(weight, variance, ((below + above) / 255).clamp(min=1e-8))
    # A whole shift keeps zero exact, which is where most of GELU's outputs lie.
    shift = ((below - mean) / step).round()
    weight_step = _weight_steps(weight * step)
    integers = (weight * step / weight_step).round()
    # The bias takes up the shift, and makes the mean input's output exact.
    bias = (
        weight.double() @ mean.double()
        - (integers * weight_step).double() @ (mean / step + shift).double()
    )
    bias = bias.float() if layer.bias is None else bias.float() + layer.bias
    return Linear(integers.to(torch.int8).contiguous(), bias, weight_step, 1 / step, shift)


def _input_steps(weight: Tensor, variance: Tensor, finest: Tensor) -> Tensor:
    """A coarser input step makes a channel's weights larger and so more exact. Balance the two."""
    energy = weight.square().sum(0).clamp(min=TINY)
    balanced = (variance / energy) ** 0.25

    def noise(step: Tensor) -> float:
        of_weights = _weight_steps(weight * step).square().sum() * (variance / step**2).sum()
        return float((step**2 * energy).sum() + of_weights)

    levels = (finest / balanced).quantile(torch.tensor([0, 0.5, 0.9, 0.99, 1]))
    return min((finest.maximum(level * balanced) for level in levels), key=noise)


def _weight_steps(weight: Tensor) -> Tensor:
    """(out, 1) steps that keep each weight, and each sum of two neighbours, within 8 bits.

    Without VNNI, x86 adds two neighbouring products in 16 bits, and 255 * 128 is what fits.
    """
    pairs = torch.nn.functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2))
    largest = weight.abs().amax(1).maximum((pairs[..., 0] + pairs[..., 1]).abs().amax(1))
    return (largest / 127).clamp(min=1e-20)[:, None]
