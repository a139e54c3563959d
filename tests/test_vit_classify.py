import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import reference_logits
from support import close, five_tensors
from torch.overrides import TorchFunctionMode

from vitcli import vit_classify
from vitcli.model.forward import cut_patches

small = st.integers(1, 3)


def images(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype)


@given(small, st.integers(1, 5), small, small, small, small, small, st.integers(0, 3), small)
def test_follows_the_specification(
    count, channels, patch, rows, columns, heads, part, depth, classes
):
    tensors = five_tensors(
        channels, patch, rows * columns, heads * part, depth, classes, torch.float64
    )
    x = images(count, channels, rows * patch, columns * patch, dtype=torch.float64)
    logits = vit_classify(x, **tensors, num_heads=heads)
    assert logits.shape == (count, classes)
    close(logits, reference_logits(x, tensors, heads), 1e-9)


def test_patch_order_of_the_specification():
    image = torch.tensor([[[[1, 2, 3, 4], [5, 6, 7, 8]]]])
    assert cut_patches(image, 2).tolist() == [[[1, 2, 5, 6], [3, 4, 7, 8]]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_keeps_dtype_and_inputs(dtype):
    tensors, x = five_tensors(dtype=dtype), images(2, 3, 16, 16, dtype=dtype)
    before = [tensor.clone() for tensor in (x, *tensors.values())]
    logits = vit_classify(x, **tensors, num_heads=2)
    assert logits.dtype == dtype
    assert all(map(torch.equal, before, (x, *tensors.values())))
    close(logits.double(), reference_logits(x.double(), tensors, 2), 30 * torch.finfo(dtype).eps)


def test_half_precision_does_not_overflow():
    tensors, x = five_tensors(dtype=torch.float16), 300 * images(2, 3, 16, 16, dtype=torch.float16)
    tensors["blocks_weights"][:, :2] *= 400  # scores and variances far beyond 65,504
    logits = vit_classify(x, **tensors, num_heads=2)
    np.testing.assert_allclose(logits, reference_logits(x, tensors, 2), atol=0.02)


def test_keeps_the_device():
    tensors = {name: tensor.to("meta") for name, tensor in five_tensors().items()}
    assert vit_classify(images(2, 3, 16, 16).to("meta"), **tensors, num_heads=2).is_meta


def test_gradients_match_finite_differences():
    tensors = five_tensors(1, 2, 2, 4, 2, 2, torch.float64).values()
    inputs = [t.requires_grad_() for t in (images(1, 1, 2, 4, dtype=torch.float64), *tensors)]
    assert torch.autograd.gradcheck(lambda *arguments: vit_classify(*arguments, 2), inputs)


def test_uses_no_packaged_helper():
    called = set()

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            called.add(func.__name__)
            return func(*args, **(kwargs or {}))

    with Recorder():
        vit_classify(images(1, 3, 16, 16), **five_tensors(), num_heads=2)
    assert {"exp", "tanh", "sqrt"} <= called
    assert not [name for name in called if re.search("softmax|gelu|norm|attention", name)]


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("cls_token", torch.zeros(15), ["cls_token", "(15,)", "(16,)"]),
        ("pos_embed", torch.zeros(10, 16), ["pos_embed", "(10, 16)", "(17, 16)"]),
        ("blocks_weights", torch.zeros(2, 5, 16, 16), ["(2, 5, 16, 16)", "(L, 6, 16, 16)"]),
        ("w_head", torch.zeros(5, 16), ["w_head", "(5, 16)", "(16, num_classes)"]),
        ("w_proj", torch.zeros(47, 16), ["w_proj", "(47, 16)", "(1, 3, 16, 16)"]),
        ("x", torch.zeros(1, 3, 16, 18), ["(1, 3, 16, 18)", "(48, 16)"]),
        ("x", torch.zeros(3, 16, 16), ["(3, 16, 16)", "(N, C, H, W)"]),
        ("x", torch.zeros(1, 3, 16, 16, dtype=torch.uint8), ["x", "uint8"]),
        ("w_head", torch.zeros(16, 5).double(), ["w_head", "float64", "float32"]),
        ("num_heads", 3, ["num_heads", "16"]),
        ("num_heads", 0, ["num_heads"]),
        ("num_heads", 2.0, ["num_heads"]),
    ],
)
def test_names_what_does_not_fit(name, value, words):
    arguments = five_tensors() | {"x": images(1, 3, 16, 16), "num_heads": 2, name: value}
    with pytest.raises(ValueError) as error:
        vit_classify(**arguments)
    assert all(word in str(error.value) for word in words)
