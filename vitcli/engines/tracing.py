"""Tracing the forward pass into an OpenVINO graph."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vitcli.engines.engine import Array
from vitcli.engines.network import Network
from vitcli.engines.runtime import openvino


class LinearAsConvolution(TorchFunctionMode):
    """Records a linear layer as the 1x1 convolution that it equals, where AVX2 runs that faster.

    It is twice as fast in int8, and a little faster in float32 with the MLP's activation fused in.
    Narrowing float32 convolutions are four times slower at some token counts, such as 196.
    """

    _quantised: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.fake_quantize_per_tensor_affine:
            self._quantised = func(*args)
            return self._quantised
        if func is not torch.nn.functional.linear or args[0].dim() != 3:
            return func(*args, **(kwargs or {}))
        tokens, weight, bias = args
        if tokens is not self._quantised and weight.shape[0] <= weight.shape[1]:
            return func(*args)
        row = tokens[:, None].permute(0, 3, 1, 2)  # (N, D, 1, T); no data moves
        return torch.conv2d(row, weight[:, :, None, None], bias).permute(0, 2, 3, 1)[:, 0]


class _Traceable(torch.nn.Module):
    def __init__(self, network: Network, kept_patches: Sequence[int], convolve: bool) -> None:
        super().__init__()
        self.network, self.kept_patches, self.convolve = network, kept_patches, convolve

    def forward(self, pixels: Tensor) -> Tensor:
        with LinearAsConvolution() if self.convolve else nullcontext():
            return torch.cat(self.network(pixels, self.kept_patches), 1)


def trace(network: Network, example: Array, kept_patches: Sequence[int], convolve: bool) -> Any:
    """A graph of fixed shape from pixels to rows of logits followed by the embedding."""
    pixels = torch.from_numpy(example)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # they say that shapes become constants, as intended
        module = _Traceable(network, kept_patches, convolve)
        traced = torch.jit.trace(module, pixels, check_trace=False)
        return openvino.convert_model(traced, example_input=pixels, input=[pixels.shape])
