"""The shapes that `vit_classify` needs. Free of torch, so that a file's header can be checked."""

import math
from collections.abc import Mapping

Shape = tuple[int, ...]

FIVE_TENSORS = ("w_proj", "cls_token", "pos_embed", "blocks_weights", "w_head")


def check_weight_shapes(shapes: Mapping[str, Shape]) -> None:
    w_proj = shapes["w_proj"]
    if len(w_proj) != 2 or 0 in w_proj:
        raise ValueError(f"w_proj has shape {w_proj}, expected (C*P*P, D) with both positive.")
    width = w_proj[1]
    patterns: dict[str, tuple[int | str, ...]] = {
        "cls_token": (width,),
        "pos_embed": ("M+1", width),
        "blocks_weights": ("L", 6, width, width),
        "w_head": (width, "num_classes"),
    }
    least = {"M+1": 2, "L": 0, "num_classes": 1}
    for name, pattern in patterns.items():
        shape = shapes[name]
        if len(shape) != len(pattern) or not all(
            found >= least[wanted] if isinstance(wanted, str) else found == wanted
            for found, wanted in zip(shape, pattern, strict=True)
        ):
            expected = str(pattern).replace("'", "")
            raise ValueError(
                f"{name} has shape {shape}, expected {expected} for w_proj of shape {w_proj}."
            )


def patch_side(x: Shape, w_proj: Shape, pos_embed: Shape) -> int:
    """P, once the images are known to fit the weights."""
    if len(x) != 4 or 0 in x:
        raise ValueError(f"x has shape {x}, expected (N, C, H, W) with all four positive.")
    _, channels, height, width = x
    side = math.isqrt(w_proj[0] // channels)
    if channels * side * side != w_proj[0]:
        raise ValueError(
            f"w_proj has shape {w_proj}, expected ({channels}*P*P, D) for x of shape {x}."
        )
    if height % side or width % side:
        raise ValueError(
            f"x has shape {x}, whose sides are not multiples of the patch side {side} that "
            f"w_proj of shape {w_proj} gives."
        )
    expected = ((height // side) * (width // side) + 1, w_proj[1])
    if pos_embed != expected:
        raise ValueError(
            f"pos_embed has shape {pos_embed}, expected {expected} for x of shape {x}."
        )
    return side
