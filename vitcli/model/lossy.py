"""The layers of an optimised model's stages, made from its exact weights and a few stored values.

| Stored | Holds |
| `int8.LAYER` | The grid of that layer's input: its mean, step and shift, (3, in) |
| `narrow.SITE.mean`, `.encode`, `.decode` | The directions that a narrowed block keeps there |
| `narrow.int8.LAYER` | The grid of a layer that narrowing changes or adds |
"""

import torch
from torch import Tensor

from vitcli.model.weights import PROJECTIONS, Linear, linear_named, parts_named
from vitcli.spec import Stage
from vitcli.vectors import Tensors

INT8, NARROW = "int8", "narrow"


def exact_part(stored: Tensors) -> Tensors:
    return {k: v for k, v in stored.items() if not k.startswith((f"{INT8}.", f"{NARROW}."))}


def stage_tensors(stored: Tensors, stage: Stage) -> Tensors:
    tensors, grids = exact_part(stored), parts_named(stored, INT8)
    if stage.narrowed:
        tensors = narrowed(tensors, parts_named(stored, NARROW))
        grids = {k: v for k, v in grids.items() if tensors[f"{k}.weight"] is stored[f"{k}.weight"]}
        grids |= parts_named(stored, f"{NARROW}.{INT8}")
    for name, grid in grids.items():
        parts = vars(int8_layer(linear_named(tensors, name), grid)).items()
        tensors |= {f"{name}.{part}": value for part, value in parts if isinstance(value, Tensor)}
    return tensors


def narrowed(exact: Tensors, bases: Tensors) -> Tensors:
    """At each site, `mean + (x - mean) @ encode.T @ decode` stands for x."""
    tensors = dict(exact)
    for site in (name.removesuffix(".encode") for name in bases if name.endswith(".encode")):
        mean, encode, decode = (bases[f"{site}.{k}"].float() for k in ("mean", "encode", "decode"))
        block, kind = site.rsplit(".", 1)
        is_before = kind.startswith("before")
        changed = {site: (encode, -encode @ mean) if is_before else (decode.T, mean)}
        for name in (f"{block}.{layer}" for layer in PROJECTIONS[kind]):
            weight, bias = exact[f"{name}.weight"], exact.get(f"{name}.bias", 0)
            changed[name] = (
                (weight @ decode.T, bias + weight @ mean)
                if is_before
                else (encode @ weight, encode @ (bias - mean))
            )
        for name, (weight, bias) in changed.items():
            tensors |= {f"{name}.weight": weight.contiguous(), f"{name}.bias": bias}
    return tensors


def int8_layer(layer: Linear, grid: Tensor) -> Linear:
    """Unsigned inputs with a scale for each channel, and weights with one for each row."""
    mean, step, shift = grid.float()
    scaled = layer.weight * step
    weight_step = weight_steps(scaled)
    integers = scaled.div_(weight_step).round_()
    # The bias takes up the shift, and makes the mean input's output exact.
    bias = layer.weight @ mean - (integers @ (mean / step + shift)) * weight_step[:, 0]
    bias = bias if layer.bias is None else bias + layer.bias
    return Linear(integers.to(torch.int8).contiguous(), bias, weight_step, 1 / step, shift)


def weight_steps(weight: Tensor) -> Tensor:
    """(out, 1) steps that keep each weight, and each sum of two neighbours, within 8 bits.

    Without VNNI, x86 adds two neighbouring products in 16 bits, and 255 * 128 is what fits.
    """
    pairs = weight[:, :-1:2] + weight[:, 1::2] if weight.shape[1] > 1 else weight
    largest = weight.abs().amax(1).maximum(pairs.abs().amax(1))
    return (largest / 127).clamp(min=1e-20)[:, None]
