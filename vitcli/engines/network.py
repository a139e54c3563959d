"""A checkpoint as a torch function of pixels: what engines run, trace or compile."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitcli.checkpoints import Checkpoint
from vitcli.model import five_tensor
from vitcli.model.forward import forward, normalise_pixels
from vitcli.model.weights import assemble
from vitcli.spec import Precision


class Network:
    def __init__(
        self, checkpoint: Checkpoint, precision: Precision, device: str, embeddings: bool
    ) -> None:
        self.spec = checkpoint.spec
        self.dtype = torch.float64 if precision == Precision.FLOAT64 else torch.float32
        product_dtype = getattr(torch, precision)
        # `vit_classify` returns no embedding and keeps nothing in half precision.
        read_five = (
            None if embeddings or product_dtype != self.dtype else checkpoint.read_five_tensors
        )
        self.is_plain = read_five is not None

        def place(name: str, tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor.to(device)
            # Only the blocks' products are lowered; norms, the residual and the head stay wide.
            return tensor.to(device, product_dtype if name.startswith("blocks.") else self.dtype)

        stored = (read_five or checkpoint.read_tensors)()
        self.tensors = {name: place(name, tensor) for name, tensor in stored.items()}
        if not self.is_plain:
            self.weights = assemble(self.tensors, self.spec.architecture.encoder.depth)

    def __call__(self, pixels: Tensor, kept_patches: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        architecture = self.spec.architecture
        images = normalise_pixels(pixels, self.spec.preprocessing, self.dtype)
        if not self.is_plain:
            return forward(images, self.weights, architecture, kept_patches)
        heads = architecture.encoder.num_heads
        logits = five_tensor.vit_classify(images, **self.tensors, num_heads=heads)
        return logits, logits[:, :0]
