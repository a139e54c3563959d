"""The weights record that every checkpoint is bent to, and its flat tensor names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vitcli.vectors import Tensors

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Takes the place of torch's `linear`, to record a layer or to trace it in another form."""


@dataclass(frozen=True)
class Linear:
    """`x @ weight.T + bias`. An int8 layer also has the three scales."""

    weight: Tensor  # (out, in)
    bias: Tensor | None = None
    weight_scale: Tensor | None = None  # (out, 1)
    input_scale: Tensor | None = None  # (in,)
    input_shift: Tensor | None = None  # (in,)
    product: Product = torch.nn.functional.linear


Products = Callable[[str, Linear], Product]
"""Chooses the product of each layer, by its name."""


@dataclass(frozen=True)
class Norm:
    gain: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Block:
    """A block's norms have no weights: loading folds them into the layers that follow."""

    query: Linear
    key: Linear
    value: Linear
    out: Linear
    up: Linear
    down: Linear
    # A narrowed block's layers read, or write, only a few directions of the tokens.
    before_attention: Linear | None = None
    after_out: Linear | None = None
    before_up: Linear | None = None
    after_down: Linear | None = None


@dataclass(frozen=True)
class Weights:
    patch: Linear
    prefix: Tensor  # (prefix tokens, D), their positions already added
    positions: Tensor  # (M, D)
    blocks: tuple[Block, ...]
    head: Linear | None = None
    early_norm: Norm | None = None
    final_norm: Norm | None = None
    pool: Block | None = None
    probe: Tensor | None = None  # (1, D), the token with which `pool` attends
    pooled_norm: Norm | None = None
    projection: Linear | None = None


BLOCK_LAYERS = ("query", "key", "value", "out", "up", "down")
PROJECTIONS = {
    "before_attention": ("query", "key", "value"),
    "after_out": ("out",),
    "before_up": ("up",),
    "after_down": ("down",),
}


def parts_named(tensors: Mapping[str, Tensor], name: str) -> Tensors:
    """The tensors below `name`, keyed by the rest of their names."""
    start = f"{name}."
    return {key[len(start) :]: value for key, value in tensors.items() if key.startswith(start)}


def linear_named(
    tensors: Mapping[str, Tensor], name: str, products: Products | None = None
) -> Linear:
    parts: dict[str, Any] = parts_named(tensors, name)
    layer = Linear(**parts)
    return replace(layer, product=products(name, layer)) if products else layer


def norm_named(tensors: Mapping[str, Tensor], name: str) -> Norm | None:
    parts = parts_named(tensors, name)
    return Norm(**parts) if parts else None


def block_named(
    tensors: Mapping[str, Tensor], name: str, products: Products | None = None
) -> Block:
    own = {key: tensor for key, tensor in tensors.items() if key.startswith(f"{name}.")}
    layers = *BLOCK_LAYERS, *(layer for layer in PROJECTIONS if f"{name}.{layer}.weight" in own)
    return Block(**{layer: linear_named(own, f"{name}.{layer}", products) for layer in layers})


def assemble(
    tensors: Mapping[str, Tensor], depth: int, products: Products | None = None
) -> Weights:
    """Arrange flat tensors as the record. Nothing is copied, so gradients reach them."""

    def optional_linear(name: str) -> Linear | None:
        return linear_named(tensors, name) if f"{name}.weight" in tensors else None

    return Weights(
        patch=linear_named(tensors, "patch", products),
        prefix=tensors["prefix"],
        positions=tensors["positions"],
        blocks=tuple(block_named(tensors, f"blocks.{index}", products) for index in range(depth)),
        head=optional_linear("head"),
        early_norm=norm_named(tensors, "early_norm"),
        final_norm=norm_named(tensors, "final_norm"),
        pool=block_named(tensors, "pool", products) if "probe" in tensors else None,
        probe=tensors.get("probe"),
        pooled_norm=norm_named(tensors, "pooled_norm"),
        projection=optional_linear("projection"),
    )
