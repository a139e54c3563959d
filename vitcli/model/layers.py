"""The steps of a block, each from basic tensor operations.

Axes: N images, T tokens, Q the tokens that ask, D features, H heads.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from vitcli.model.weights import Linear, Norm
from vitcli.spec import Activation

Watcher = Callable[[Tensor], None]
"""Is shown each attention map, (N, H, Q, T), in order."""


def widen(x: Tensor) -> Tensor:
    """At least float32: half precision overflows in squares and loses small terms of sums."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def round_to_bytes(x: Tensor) -> Tensor:
    """The nearest of 0 to 255. Gradients pass as if nothing were rounded."""
    if not x.is_mps:  # OpenVINO picks its int8 kernels by this operation, which MPS lacks
        return torch.fake_quantize_per_tensor_affine(x, 1.0, 0, 0, 255)
    x = x.clamp(0, 255)
    return x + (x.round() - x).detach()


def linear(x: Tensor, layer: Linear) -> Tensor:
    weight = layer.weight
    if layer.weight_scale is not None:
        assert layer.input_scale is not None and layer.input_shift is not None
        # Scales are fixed, so a picture's result does not depend on its batch.
        x = round_to_bytes(x * layer.input_scale + layer.input_shift)
        weight = weight.float() * layer.weight_scale
    if x.dtype != weight.dtype:
        x = x.to(weight.dtype)
    return layer.product(x, weight, layer.bias)


def optional_linear(x: Tensor, layer: Linear | None) -> Tensor:
    return x if layer is None else linear(x, layer)


def convolution(
    tokens: Tensor, weight: Tensor, bias: Tensor | None, *, column: bool = False, keys: bool = False
) -> Tensor:
    """A linear layer as the 1x1 convolution that it equals, which oneDNN often runs faster."""
    if tokens.dim() != 3:
        return torch.nn.functional.linear(tokens, weight, bias)
    image = tokens.unsqueeze(2 if column else 1).permute(0, 3, 1, 2)  # (N, D, 1, T) as a row
    image = torch.conv2d(image, weight[:, :, None, None], bias)
    # Attention transposes the keys back, which leaves a quick change of layout.
    return image.flatten(2).transpose(1, 2) if keys else image.permute(0, 2, 3, 1).flatten(1, 2)


def normalise(x: Tensor, eps: float) -> Tensor:
    x = widen(x)
    centred = x - x.mean(-1, keepdim=True)
    variance = (centred**2).mean(-1, keepdim=True)
    return centred / torch.sqrt(variance + eps)


def optional_norm(x: Tensor, norm: Norm | None, eps: float) -> Tensor:
    return x if norm is None else normalise(x, eps) * norm.gain + norm.bias


def softmax(scores: Tensor) -> Tensor:
    exponentials = torch.exp(scores - scores.amax(-1, keepdim=True))
    return exponentials / exponentials.sum(-1, keepdim=True)


def activate(z: Tensor, activation: Activation) -> Tensor:
    z = widen(z)
    match activation:
        case Activation.TANH_GELU:
            return 0.5 * z * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))
        case Activation.GELU:
            return 0.5 * z * (1 + torch.erf(z / math.sqrt(2)))
        case Activation.QUICK_GELU:
            return z * torch.sigmoid(1.702 * z)
        case Activation.SWIGLU:
            gate, value = z.chunk(2, -1)
            return gate * torch.sigmoid(gate) * value


def split_heads(x: Tensor, num_heads: int) -> Tensor:
    return torch.unflatten(x, -1, (num_heads, -1)).transpose(1, 2)  # (N, H, T, D/H)


def attention_map(q: Tensor, k: Tensor, num_heads: int, bias: Tensor | None) -> Tensor:
    if q.dtype == torch.float16:  # bfloat16 has float32's range and keeps its fast product
        q, k = q.float(), k.float()
    q, k = split_heads(q, num_heads), torch.unflatten(k.transpose(1, 2), 1, (num_heads, -1))
    scores = widen(q @ k) / math.sqrt(q.shape[-1])  # (N, H, Q, T)
    return softmax(scores if bias is None else scores + bias)


def attend(
    q: Tensor, k: Tensor, v: Tensor, num_heads: int, bias: Tensor | None, watch: Watcher | None
) -> Tensor:
    attention = attention_map(q, k, num_heads, bias)
    if watch is not None:
        watch(attention)
    if attention.dtype != v.dtype:
        attention = attention.to(v.dtype)
    return (attention @ split_heads(v, num_heads)).transpose(1, 2).flatten(2)  # (N, Q, D)
