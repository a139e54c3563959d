"""Changes of weights that let every family run through one forward pass.

Each is exact in real arithmetic. The input is keyed by the roles that readers claim.
"""

import math

import torch
from torch import Tensor

from vitcli.spec import ModelSpec, Size
from vitcli.vectors import Tensors


def fold_image_tower(
    tensors: Tensors, spec: ModelSpec, stored_grid: Size, antialias: bool
) -> Tensors:
    encoder = spec.architecture.encoder
    tensors["patch.weight"] = tensors["patch.weight"].flatten(1)
    _fold_prefix(tensors, encoder.width, math.prod(stored_grid))
    tensors["positions"] = _resize_grid(tensors["positions"], stored_grid, spec.grid, antialias)
    fold_blocks(tensors, encoder.depth)
    if "probe" in tensors:
        tensors["probe"] = tensors["probe"].reshape(1, -1)
        _split(tensors, "pool", "qkv", ("query", "key", "value"))
        _split(tensors, "pool", "kv", ("key", "value"))
        _fold_norm(tensors, "pool.norm2", ["pool.up"])
    if "second_head.weight" in tensors:
        # The mean of two heads' logits is one head over the two tokens joined.
        both = [tensors["head.weight"], tensors.pop("second_head.weight")]
        tensors["head.weight"] = torch.cat(both, 1) / 2
        tensors["head.bias"] = (tensors["head.bias"] + tensors.pop("second_head.bias")) / 2
    return _name_gains(tensors)


def fold_text_tower(tensors: Tensors, depth: int) -> Tensors:
    fold_blocks(tensors, depth)
    return _name_gains(tensors)


def fold_blocks(tensors: Tensors, depth: int) -> None:
    for block in (f"blocks.{index}" for index in range(depth)):
        _split(tensors, block, "qkv", ("query", "key", "value"))
        if f"{block}.gate.weight" in tensors:
            for part in ("weight", "bias"):
                halves = [tensors.pop(f"{block}.gate.{part}"), tensors[f"{block}.up.{part}"]]
                tensors[f"{block}.up.{part}"] = torch.cat(halves)
        _fold_norm(tensors, f"{block}.norm1", [f"{block}.{n}" for n in ("query", "key", "value")])
        _fold_norm(tensors, f"{block}.norm2", [f"{block}.up"])
        for name, layer in (("scale1", "out"), ("scale2", "down")):
            if (scale := tensors.pop(f"{block}.{name}", None)) is not None:
                layer = f"{block}.{layer}"
                tensors[f"{layer}.weight"] = tensors[f"{layer}.weight"] * scale[:, None]
                tensors[f"{layer}.bias"] = tensors[f"{layer}.bias"] * scale


def _split(tensors: Tensors, block: str, fused: str, layers: tuple[str, ...]) -> None:
    for part in ("weight", "bias"):
        if (joined := tensors.pop(f"{block}.{fused}.{part}", None)) is not None:
            for layer, rows in zip(layers, joined.chunk(len(layers)), strict=True):
                tensors[f"{block}.{layer}.{part}"] = rows.clone()


def _fold_norm(tensors: Tensors, norm: str, layers: list[str]) -> None:
    gain, shift = tensors.pop(f"{norm}.weight"), tensors.pop(f"{norm}.bias")
    for layer in layers:
        weight = tensors[f"{layer}.weight"]
        tensors[f"{layer}.bias"] = weight @ shift + tensors.get(f"{layer}.bias", 0)
        tensors[f"{layer}.weight"] = weight * gain


def _fold_prefix(tensors: Tensors, width: int, patches: int) -> None:
    """Join the tokens that stand before the patches, and add their position rows into them."""
    roles = [role for role in ("class_token", "second_token", "registers") if role in tensors]
    prefix = torch.cat([torch.empty(0, width), *(tensors.pop(r).reshape(-1, width) for r in roles)])
    positions = tensors["positions"].reshape(-1, width)
    positioned = len(positions) - patches
    prefix[:positioned] += positions[:positioned]
    tensors["prefix"], tensors["positions"] = prefix, positions[positioned:]


def _resize_grid(positions: Tensor, stored: Size, wanted: Size, antialias: bool) -> Tensor:
    if stored == wanted:
        return positions
    grid = positions.T.reshape(1, -1, *stored)
    resized = torch.nn.functional.interpolate(grid, wanted, mode="bicubic", antialias=antialias)
    return resized[0].flatten(1).T.contiguous()


def _name_gains(tensors: Tensors) -> Tensors:
    return {name.replace("_norm.weight", "_norm.gain"): value for name, value in tensors.items()}
