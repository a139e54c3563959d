"""Which patches speak for a class: attention weighted by its gradient.

After Chefer et al., "Generic Attention-model Explainability" (2021).
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vitcli.classes.matching import ClassMatcher
from vitcli.classes.scores import Prediction
from vitcli.classifier import Classifier
from vitcli.engines.cores import limit_torch_threads
from vitcli.engines.devices import resolve_device
from vitcli.engines.eager import true_float32
from vitcli.engines.gpu import reporting_full_gpu, turn_on
from vitcli.engines.network import Network
from vitcli.errors import ImageError, UsageError
from vitcli.images.discovery import Discovery, Input
from vitcli.model.forward import forward, normalise_pixels
from vitcli.spec import Pooling, Precision
from vitcli.vectors import Array

CLASSES_SHOWN = 3


@dataclass(frozen=True, eq=False)
class Explanation:
    path: str
    pixels: Array
    """(H, W, C), as the model saw the picture."""
    heat: Array
    """One value for each patch, (rows, columns). Only their ratios mean anything."""
    patch: int
    target: Prediction
    best: list[Prediction]


class Explainer:
    def __init__(self, classifier: Classifier, target: str | int | None = None) -> None:
        """`target` is a class's name or index; without it, each picture's best class."""
        classifier.require_head()
        self.model = model = classifier.model
        if not model.spec.architecture.encoder.depth:
            raise UsageError(f"{model.checkpoint.name}: has no blocks, so no patch matters.")
        self.classifier, self.target = classifier, _index_of(target, classifier.labels)
        self.device = resolve_device(model.options.device)
        limit_torch_threads(model.options.threads)
        with turn_on(self.device), reporting_full_gpu(model.checkpoint.name):
            self.network = Network(model.checkpoint, Precision.FLOAT32, self.device)

    def explain(self, picture: Input) -> Explanation:
        """An optimised model is explained without merging. Raises ImageError if unreadable."""
        with turn_on(self.device), reporting_full_gpu("Explaining a picture"):
            return self._explain(picture)

    def _explain(self, picture: Input) -> Explanation:
        source, spec = next(Discovery().sources(picture)), self.model.spec
        if source.is_tensor:
            raise ImageError("is a tensor, which cannot be drawn. Give a picture.")
        pixels = self.model.loader.load(source)
        batch = torch.tensor(pixels[None], device=self.device)
        classes = self.classifier.classes
        maps: list[Tensor] = []
        with torch.enable_grad(), true_float32():
            images = normalise_pixels(batch, spec.preprocessing, torch.float32).requires_grad_()
            logits, embedding = forward(
                images, self.network.weights, spec.architecture, watch=maps.append
            )
            if head := self.classifier.text_head:
                in_torch = replace(head, weight=embedding.new_tensor(head.weight))
                logits = in_torch.logits(embedding[0], torch.einsum)[None]
            if not logits.isfinite().all():
                raise ImageError("gives a result that is NaN or infinite. Check the weights.")
            signed = torch.cat([-logits, logits], 1) if classes.is_binary else logits
            target = int(signed.argmax()) if self.target is None else self.target
            gradients = torch.autograd.grad(signed[0, target], maps)
        flows = [
            (a * g).detach().clamp(min=0).mean(1)[0] for a, g in zip(maps, gradients, strict=True)
        ]
        prefix = spec.architecture.prefix_tokens
        if spec.architecture.pooling == Pooling.ATTENTION:  # the pool sees only patches
            flows[-1] = torch.nn.functional.pad(flows[-1], (prefix, 0))
        heat = torch.stack([flow.sum(0) for flow in flows]).sum(0)[prefix:]
        ranked = classes.top(logits[0].detach().cpu().numpy(), len(classes.names))
        chosen = next(prediction for prediction in ranked if prediction.index == target)
        grid = np.asarray(heat.reshape(spec.grid).cpu())
        return Explanation(
            source.name, pixels, grid, spec.architecture.patch, chosen, ranked[:CLASSES_SHOWN]
        )


def _index_of(target: str | int | None, labels: tuple[str, ...]) -> int | None:
    if target is None:
        return None
    index = ClassMatcher(labels).find(target) if isinstance(target, str) else None
    if index is None and str(target).isdecimal() and int(target) < len(labels):
        index = int(target)
    if index is None:
        raise UsageError(
            f"--target {target}: the model has no such class. `vitcli inspect` lists them."
        )
    return index
