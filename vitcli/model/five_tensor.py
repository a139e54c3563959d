"""`vit_classify`: the plain Vision Transformer of five weight tensors."""

from numbers import Integral

from torch import Tensor

from vitcli.model.forward import forward
from vitcli.model.layers import widen
from vitcli.model.shapes import FIVE_TENSORS, check_weight_shapes, patch_side
from vitcli.model.weights import BLOCK_LAYERS, assemble
from vitcli.spec import Activation, Architecture, Encoder
from vitcli.vectors import Tensors


def vit_classify(
    x: Tensor,
    w_proj: Tensor,
    cls_token: Tensor,
    pos_embed: Tensor,
    blocks_weights: Tensor,
    w_head: Tensor,
    num_heads: int,
) -> Tensor:
    """Raw logits, (N, num_classes), with the dtype and device of the inputs.

    Args:
        x: images, (N, C, H, W).
        w_proj: the patch projection, (C*P*P, D).
        cls_token: the class token, (D,).
        pos_embed: positions of the class token and then the M patches, (M + 1, D).
        blocks_weights: w_q, w_k, w_v, w_o, w_mlp1 and w_mlp2 of each block, (L, 6, D, D).
        w_head: the classifier, (D, num_classes).
        num_heads: a positive divisor of D.

    Raises:
        ValueError: the arguments do not fit each other.
    """
    five = (w_proj, cls_token, pos_embed, blocks_weights, w_head)
    patch = _check(x, dict(zip(FIVE_TENSORS, five, strict=True)), num_heads)
    depth, _, width, _ = map(int, blocks_weights.shape)
    encoder = Encoder(width, depth, int(num_heads), eps=1e-5, activation=Activation.TANH_GELU)
    weights = assemble(pack(*map(widen, five)), depth)
    logits, _ = forward(widen(x), weights, Architecture(encoder, patch, int(x.shape[1])))
    return logits.to(x.dtype)


def pack(
    w_proj: Tensor, cls_token: Tensor, pos_embed: Tensor, blocks_weights: Tensor, w_head: Tensor
) -> Tensors:
    """The five tensors under the general names, where a layer's weight is (out, in)."""
    tensors = {
        "patch.weight": w_proj.T,
        "prefix": (cls_token + pos_embed[0])[None],
        "positions": pos_embed[1:],
        "head.weight": w_head.T,
    }
    for index, matrices in enumerate(blocks_weights.unbind()):
        for layer, matrix in zip(BLOCK_LAYERS, matrices.unbind(), strict=True):
            tensors[f"blocks.{index}.{layer}.weight"] = matrix.T
    return tensors


def _check(x: Tensor, weights: Tensors, num_heads: int) -> int:
    for name, tensor in {"x": x, **weights}.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}, expected a torch.Tensor.")
        if not tensor.is_floating_point():
            raise ValueError(f"{name} has dtype {tensor.dtype}, expected a floating-point dtype.")
        if (tensor.dtype, tensor.device) != (x.dtype, x.device):
            raise ValueError(
                f"{name} is {tensor.dtype} on {tensor.device}, but x is {x.dtype} on {x.device}."
            )
    shapes = {name: tuple(map(int, tensor.shape)) for name, tensor in weights.items()}
    check_weight_shapes(shapes)
    width = shapes["w_proj"][1]
    is_whole = isinstance(num_heads, Integral) and not isinstance(num_heads, bool)
    if not is_whole or num_heads < 1 or width % num_heads:
        raise ValueError(f"num_heads is {num_heads!r}, expected a positive divisor of D = {width}.")
    return patch_side(tuple(map(int, x.shape)), shapes["w_proj"], shapes["pos_embed"])
