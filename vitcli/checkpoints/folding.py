"""Changes of weights that let every family run through one forward pass.

Each is exact in real arithmetic. The input is keyed by the roles that readers claim.
"""

import math

import torch
from torch import Tensor

from vitcli.checkpoints.pretrained import Tower
from vitcli.spec import Encoder, ModelSpec, Size
from vitcli.vectors import Tensors


def fold_image_tower(tensors: Tensors, spec: ModelSpec, tower: Tower) -> Tensors:
    encoder, stored_grid = spec.architecture.encoder, tower.stored_grid
    if "positions" not in tensors:  # rotary positions alone
        stored_grid, tensors["positions"] = spec.grid, torch.zeros(spec.num_patches, encoder.width)
    tensors["patch.weight"] = tensors["patch.weight"].flatten(1)
    _fold_prefix(tensors, encoder.width, math.prod(stored_grid))
    tensors["positions"] = _resize_grid(
        tensors["positions"], stored_grid, spec.grid, tower.antialias
    )
    fold_blocks(tensors, encoder.depth)
    if tower.turns_neighbours:
        _pair_halves(tensors, encoder, tower.turns_columns_first)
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
    return _final_names(tensors)


def fold_text_tower(tensors: Tensors, depth: int) -> Tensors:
    fold_blocks(tensors, depth)
    return _final_names(tensors)


def fold_blocks(tensors: Tensors, depth: int) -> None:
    for block in (f"blocks.{index}" for index in range(depth)):
        _split(tensors, block, "qkv", ("query", "key", "value"))
        if f"{block}.gate.weight" in tensors:
            for part in ("weight", "bias"):
                if (gate := tensors.pop(f"{block}.gate.{part}", None)) is not None:
                    tensors[f"{block}.up.{part}"] = torch.cat([gate, tensors[f"{block}.up.{part}"]])
        _fold_norm(tensors, f"{block}.norm1", [f"{block}.{n}" for n in ("query", "key", "value")])
        _fold_norm(tensors, f"{block}.norm2", [f"{block}.up"])
        for norm, last, name in (("attended", "out", "scale1"), ("hidden", "down", "scale2")):
            layer = f"{block}.{last}"
            if f"{block}.{norm}_norm.weight" in tensors:
                _fold_norm(tensors, f"{block}.{norm}_norm", [layer])
            if (scale := tensors.pop(f"{block}.{name}", None)) is not None:
                tensors[f"{layer}.weight"] = tensors[f"{layer}.weight"] * scale[:, None]
                tensors[f"{layer}.bias"] = tensors.get(f"{layer}.bias", 0) * scale


def _pair_halves(tensors: Tensors, encoder: Encoder, columns_first: bool) -> None:
    """Reorder the features of queries and keys alike, which changes no score, as `rotary` asks."""
    order = torch.arange(encoder.width).reshape(encoder.num_heads, 2, -1, 2)  # axis, wave, pair
    order = (order.flip(1) if columns_first else order).permute(0, 3, 1, 2).flatten()
    for index in range(encoder.depth):
        for part in ("query.weight", "query.bias", "key.weight", "key.bias"):
            tensors[f"blocks.{index}.{part}"] = tensors[f"blocks.{index}.{part}"][order]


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


def _final_names(tensors: Tensors) -> Tensors:
    if "projection.transposed" in tensors:
        tensors["projection.weight"] = tensors.pop("projection.transposed").T.contiguous()
    return {name.replace("_norm.weight", "_norm.gain"): value for name, value in tensors.items()}
