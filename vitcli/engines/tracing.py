"""Tracing the forward pass into an OpenVINO graph."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vitcli.engines.network import Network
from vitcli.engines.runtime import openvino
from vitcli.model.weights import Linear, Product
from vitcli.vectors import Array


def convolution(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer as the 1x1 convolution that it equals."""
    if tokens.dim() != 3:
        return torch.nn.functional.linear(tokens, weight, bias)
    row = tokens[:, None].permute(0, 3, 1, 2)  # (N, D, 1, T); no data moves
    return torch.conv2d(row, weight[:, :, None, None], bias).permute(0, 2, 3, 1)[:, 0]


def for_avx2(name: str, layer: Linear) -> Product:
    """There a convolution is twice as fast in int8, and a little faster for a widening layer.

    Narrowing float32 convolutions are four times slower at some token counts, such as 196.
    """
    widens = layer.weight.shape[0] > layer.weight.shape[1]
    return convolution if widens or layer.weight_scale is not None else layer.product


class _Traceable(torch.nn.Module):
    def __init__(self, network: Network, kept_patches: Sequence[int]) -> None:
        super().__init__()
        self.network, self.kept_patches = network, kept_patches

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.cat(self.network(pixels, self.kept_patches), 1)


def trace(network: Network, example: Array, kept_patches: Sequence[int]) -> Any:
    """A graph of fixed shape from pixels to rows of logits followed by the embedding."""
    pixels = torch.from_numpy(example)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # they say that shapes become constants, as intended
        traced = torch.jit.trace(_Traceable(network, kept_patches), pixels, check_trace=False)
        return openvino.convert_model(traced, example_input=pixels, input=[pixels.shape])
