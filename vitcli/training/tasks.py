"""Fitting through the forward pass: fine-tuned blocks, or a five-tensor model from scratch."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from vitcli.engines import LoadedModel
from vitcli.engines.pipeline import map_batches
from vitcli.errors import ImageError, UsageError
from vitcli.images.preprocessing import Loader
from vitcli.images.sources import Source
from vitcli.model.five_tensor import pack, vit_classify
from vitcli.model.forward import forward, normalise_pixels
from vitcli.model.weights import assemble
from vitcli.spec import ModelSpec
from vitcli.training.augmentation import AugmentingLoader
from vitcli.training.head import Head
from vitcli.training.loop import Task
from vitcli.training.recipe import Recipe
from vitcli.training.splitting import Example, Split
from vitcli.vectors import Array, Tensors

VALIDATION_BATCH = 32
# Steps are sized for weights of this spread. Folded norms and LayerScale make others far smaller.
USUAL_WEIGHT_SPREAD = 0.03
HEAD_RATE_FACTOR = 2.0


class PixelTask(Task):
    """Decodes its pictures again in every epoch, so that memory holds none of them."""

    def __init__(self, split: Split, recipe: Recipe, model: LoadedModel, device: str) -> None:
        super().__init__(split, recipe.balance)
        self.split, self.recipe, self.loader = split, recipe, model.loader
        self.spec, self.device, self.threads = model.spec, device, model.options.cores
        self._digests = {example.source.path: example.digest for example in split.train}

    @abstractmethod
    def logits(self, images: Tensor) -> Tensor: ...

    @abstractmethod
    def embeddings(self, images: Tensor) -> Tensor: ...

    def train_logits(self, batches: list[Tensor], epoch: int) -> Iterator[Tensor]:
        seed = f"{self.recipe.seed} epoch {epoch}"
        loader = AugmentingLoader(
            **vars(self.loader), kinds=self.recipe.augment, seed=seed, digests=self._digests
        )
        examples = [self.split.train[index] for index in torch.cat(batches).tolist()]
        return map(self.logits, self._images(examples, loader, list(map(len, batches))))

    def validation_logits(self) -> Tensor:
        return torch.cat(list(map(self.logits, self.plain_images(self.split.validation))))

    def plain_images(self, examples: list[Example]) -> Iterator[Tensor]:
        sizes = [VALIDATION_BATCH] * math.ceil(len(examples) / VALIDATION_BATCH)
        return self._images(examples, self.loader, sizes)

    def _images(
        self, examples: list[Example], loader: Loader, sizes: list[int]
    ) -> Iterator[Tensor]:
        def load(source: Source) -> Array:
            try:
                return loader.load(source)
            except ImageError as error:
                raise UsageError(f"{source.name}: {error} Then continue with --resume.") from error

        sources = (example.source for example in examples)
        pixels = map_batches(lambda batch: list(map(load, batch)), sources, 16, self.threads)
        for size in sizes:
            batch = torch.from_numpy(np.stack(list(islice(pixels, size)))).to(self.device)
            yield normalise_pixels(batch, self.spec.preprocessing, torch.float32)


class FineTuning(PixelTask):
    def start(self, backbone: Tensors, head: Head, blocks: int) -> None:
        """Train the last `blocks` blocks and what follows them, from a head that already fits."""
        depth = self.spec.architecture.encoder.depth
        frozen = tuple(f"blocks.{index}." for index in range(depth - blocks))
        if frozen:
            frozen += ("patch.", "prefix", "positions", "early_norm.")
        self.head = head.to(self.device)
        self.backbone = {name: tensor.to(self.device).clone() for name, tensor in backbone.items()}
        self.parameters = self.head.parameters | {
            name: tensor for name, tensor in self.backbone.items() if not name.startswith(frozen)
        }
        self.weights = assemble(self.backbone, depth)
        self._spreads = {
            name.rpartition(".")[0]: tensor.square().mean().sqrt().item()
            for name, tensor in backbone.items()
            if name.endswith(".weight")
        }

    def rate_factor(self, name: str) -> float:
        if name in self.head.parameters:
            return HEAD_RATE_FACTOR
        return self._spreads.get(name.rpartition(".")[0], USUAL_WEIGHT_SPREAD) / USUAL_WEIGHT_SPREAD

    def embeddings(self, images: Tensor) -> Tensor:
        return forward(images, self.weights, self.spec.architecture)[1]

    def logits(self, images: Tensor) -> Tensor:
        return self.head.logits(self.embeddings(images))


class FromScratch(PixelTask):
    def start(self) -> None:
        fresh = initial_five_tensors(self.spec, len(self.split.classes), self.recipe.seed)
        self.parameters = {name: tensor.to(self.device) for name, tensor in fresh.items()}

    def embeddings(self, images: Tensor) -> Tensor:
        architecture = self.spec.architecture
        weights = assemble(pack(**self.parameters), architecture.encoder.depth)
        return forward(images, weights, architecture)[1]

    def logits(self, images: Tensor) -> Tensor:
        heads = self.spec.architecture.encoder.num_heads
        return vit_classify(images, **self.parameters, num_heads=heads)


def initial_five_tensors(spec: ModelSpec, classes: int, seed: int) -> Tensors:
    architecture, generator = spec.architecture, torch.Generator().manual_seed(seed)
    width, depth = architecture.encoder.width, architecture.encoder.depth

    def matrices(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator) / math.sqrt(shape[-2])

    blocks = matrices(depth, 6, width, width)
    # There is no final norm, so each branch's share of the residual starts small.
    blocks[:, (3, 5)] /= math.sqrt(2 * max(depth, 1))
    return {
        "w_proj": matrices(architecture.channels * architecture.patch**2, width),
        "cls_token": 0.02 * torch.randn(width, generator=generator),
        "pos_embed": torch.cat([torch.zeros(1, width), sinusoidal_positions(*spec.grid, width)]),
        "blocks_weights": blocks,
        "w_head": 0.1 * matrices(width, classes),
    }


def sinusoidal_positions(rows: int, columns: int, width: int) -> Tensor:
    """Sines and cosines of each patch's row and column, from fast waves to the grid's size."""
    waves = math.ceil(width / 4)
    frequencies = math.pi / 2 * max(rows, columns, 2) ** -torch.linspace(0, 1, waves)
    places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))  # (M, 2)
    angles = places[:, None, :] * frequencies[:, None]  # (M, waves, 2)
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(1)[:, :width]
