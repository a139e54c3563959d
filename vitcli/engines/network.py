"""A checkpoint as a torch function of pixels: what engines run, trace or compile."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitcli.checkpoints import Checkpoint
from vitcli.model import five_tensor
from vitcli.model.forward import forward, normalise_pixels
from vitcli.model.lossy import exact_part, stage_tensors
from vitcli.model.weights import Products, assemble
from vitcli.spec import Precision, Stage
from vitcli.vectors import Tensors


class Network:
    def __init__(
        self,
        checkpoint: Checkpoint,
        precision: Precision,
        device: str,
        products: Products | None = None,
        stage: Stage | None = None,
    ) -> None:
        self.spec = checkpoint.spec
        self.dtype = torch.float64 if precision == Precision.FLOAT64 else torch.float32
        product_dtype = getattr(torch, precision)

        def place(name: str, tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor.to(device)
            # Only the blocks' products are lowered; norms, the residual and the head stay wide.
            return tensor.to(device, product_dtype if name.startswith("blocks.") else self.dtype)

        stored = checkpoint.read_tensors()
        stored = stage_tensors(stored, stage) if stage and stage.form else exact_part(stored)
        stored = {name: place(name, tensor) for name, tensor in stored.items()}
        self.tensors = {name: place(name, tensor) for name, tensor in packed(stored).items()}
        self.weights = assemble(self.tensors, self.spec.architecture.encoder.depth, products)
        self._five: Tensors | None = None
        if "w_head" in stored and product_dtype == self.dtype:  # `vit_classify` lowers nothing
            # With the identity beside the head, it returns the embedding after the logits.
            identity = torch.eye(self.spec.embedding_width).to(stored["w_head"])
            self._five = stored | {"w_head": torch.cat([stored["w_head"], identity], 1)}

    def __call__(self, pixels: Tensor, kept_patches: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        architecture, classes = self.spec.architecture, self.spec.num_classes
        images = normalise_pixels(pixels, self.spec.preprocessing, self.dtype)
        if self._five is None or kept_patches:
            return forward(images, self.weights, architecture, kept_patches)
        heads = architecture.encoder.num_heads
        both = five_tensor.vit_classify(images, **self._five, num_heads=heads)
        return both[:, :classes], both[:, classes:]


def packed(tensors: Tensors) -> Tensors:
    """The model itself under the names of `model.weights`, whichever kind of file it is from."""
    return five_tensor.pack(**tensors) if "w_head" in tensors else exact_part(tensors)
