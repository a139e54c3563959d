"""Tracing the forward pass into an OpenVINO graph, with each layer in its fastest form."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from vitcli.engines.runtime import CONVERTER
from vitcli.model.layers import convolution
from vitcli.model.weights import Linear, Product
from vitcli.vectors import Array


def all_convolutions(name: str, layer: Linear) -> Product:
    # Between two floating-point rows OpenVINO leaves slow transposes around the activation.
    column = layer.weight_scale is None and name.endswith(".down")
    return partial(convolution, column=column, keys=name.endswith(".key"))


def some_convolutions(name: str, layer: Linear) -> Product:
    """With AVX2, narrowing float32 convolutions are four times slower at some token counts."""
    widens = layer.weight.shape[0] > layer.weight.shape[1]
    return (
        all_convolutions(name, layer) if widens or layer.weight_scale is not None else layer.product
    )


class _Traceable(torch.nn.Module):
    def __init__(self, function: Callable[[Tensor], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat(self.function(inputs), 1)


def trace(function: Callable[[Tensor], tuple[Tensor, ...]], example: Array) -> Any:
    """A graph of fixed shape, whose rows are the function's results side by side."""
    if sys.modules.get(CONVERTER, True) is None:  # the command line has put it off
        del sys.modules[CONVERTER]
    convert, inputs = import_module(CONVERTER).convert_model, torch.from_numpy(example)
    with torch.no_grad():
        return convert(torch.export.export(_Traceable(function), (inputs,)), input=[inputs.shape])
