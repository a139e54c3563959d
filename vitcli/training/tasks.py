"""Fitting through the forward pass: fine-tuned blocks, or a five-tensor model from scratch."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from vitcli.engines import LoadedModel
from vitcli.engines.pipeline import map_batches, run_pipeline
from vitcli.errors import ImageError, UsageError
from vitcli.images.preprocessing import Loader
from vitcli.images.sources import Source
from vitcli.model.five_tensor import pack, vit_classify
from vitcli.model.forward import forward, from_tokens, normalise_pixels
from vitcli.model.weights import assemble
from vitcli.progress import Progress
from vitcli.spec import ModelSpec, Precision
from vitcli.training.augmentation import AugmentingLoader
from vitcli.training.backbone import first_blocks
from vitcli.training.head import Head
from vitcli.training.loop import Task
from vitcli.training.recipe import Recipe
from vitcli.training.splitting import Example, Split
from vitcli.vectors import Array, Tensors

VALIDATION_BATCH = 32
VALUES_PER_CORE = 200_000
# Steps are sized for weights of this spread. Folded norms and LayerScale make others far smaller.
USUAL_WEIGHT_SPREAD = 0.03
HEAD_RATE_FACTOR = 2.0


class PixelTask(Task):
    """Decodes its pictures again in every epoch, so that memory holds none of them."""

    augmented_share = 1.0

    def __init__(self, split: Split, recipe: Recipe, model: LoadedModel, device: str) -> None:
        super().__init__(split, recipe.balance)
        self.recipe, self.model, self.spec, self.device = recipe, model, model.spec, device
        self._digests = {example.source.path: example.digest for example in split.train}

    @abstractmethod
    def logits(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def embeddings(self, inputs: Tensor) -> Tensor: ...

    def train_logits(self, batches: list[Tensor], epoch: int) -> Iterator[Tensor]:
        seed = f"{self.recipe.seed} epoch {epoch}"
        loader = AugmentingLoader(
            **vars(self.model.loader),
            kinds=self.recipe.augment,
            seed=seed,
            digests=self._digests,
            share=self.augmented_share,
        )
        sources = [[self.split.train[at].source for at in batch.tolist()] for batch in batches]
        return map(self.logits, self.inputs(sources, loader))

    def validation_logits(self) -> Tensor:
        return torch.cat(list(map(self.logits, self._plain_inputs(self.split.validation))))

    @torch.no_grad()
    def embedded(self, progress: Progress) -> dict[str, Array]:
        """Every picture of the split, by digest."""
        examples = self.split.train + self.split.validation
        rows = (
            row for x in self._plain_inputs(examples) for row in self.embeddings(x).cpu().numpy()
        )
        tracked = progress.track(rows, "Mapping the training data", len(examples))
        return {example.digest: row.copy() for row, example in zip(tracked, examples, strict=True)}

    def inputs(self, batches: list[list[Source]], loader: Loader) -> Iterator[Tensor]:
        """What the trained layers take: here, the pictures."""

        def load(source: Source) -> Array:
            try:
                return loader.load(source)
            except ImageError as error:
                raise _gone(source, error) from error

        sources, threads = chain.from_iterable(batches), self.model.options.cores
        pixels = map_batches(lambda batch: list(map(load, batch)), sources, 16, threads)
        for batch in batches:
            images = torch.from_numpy(np.stack(list(islice(pixels, len(batch))))).to(self.device)
            yield normalise_pixels(images, self.spec.preprocessing, torch.float32)

    def _plain_inputs(self, examples: list[Example]) -> Iterator[Tensor]:
        sources, starts = [e.source for e in examples], range(0, len(examples), VALIDATION_BATCH)
        return self.inputs(
            [sources[at : at + VALIDATION_BATCH] for at in starts], self.model.loader
        )


def _gone(source: Source, cause: object) -> UsageError:
    return UsageError(f"{source.name}: {cause} Then continue with --resume.")


class FineTuning(PixelTask):
    """On a CPU the frozen blocks run on the engine, and torch sees only the tokens they leave."""

    def start(self, backbone: Tensors, head: Head, blocks: int) -> None:
        """Train the last `blocks` blocks and what follows them, from a head that already fits."""
        depth, on_cpu = self.spec.architecture.encoder.depth, self.device == "cpu"
        frozen = tuple(f"blocks.{index}." for index in range(depth - blocks))
        self._frozen = (
            first_blocks(self.model, backbone, len(frozen)) if frozen and on_cpu else None
        )
        self._trained = blocks
        if frozen:
            frozen += ("patch.", "prefix", "positions", "early_norm.")
        self.head = head.to(self.device)
        self.backbone = {name: tensor.to(self.device).clone() for name, tensor in backbone.items()}
        self.parameters = self.head.parameters | {
            name: tensor for name, tensor in self.backbone.items() if not name.startswith(frozen)
        }
        is_lossy = on_cpu and (self._frozen or self.model).engine.precision == Precision.BFLOAT16
        self.weights = assemble(
            self.backbone, depth, (lambda *_: _in_bfloat16) if is_lossy else None
        )
        self._spreads = {
            name.rpartition(".")[0]: tensor.square().mean().sqrt().item()
            for name, tensor in backbone.items()
            if name.endswith(".weight")
        }

    def rate_factor(self, name: str) -> float:
        if name in self.head.parameters:
            return HEAD_RATE_FACTOR
        return self._spreads.get(name.rpartition(".")[0], USUAL_WEIGHT_SPREAD) / USUAL_WEIGHT_SPREAD

    def inputs(self, batches: list[list[Source]], loader: Loader) -> Iterator[Tensor]:
        if self._frozen is None:
            yield from super().inputs(batches, loader)
            return
        # One batch at a time: an engine that worked ahead would fight torch for the cores.
        for batch in batches:
            rows = []
            for source, row in run_pipeline(batch, loader, self._frozen.engine):
                if isinstance(row, str):
                    raise _gone(source, row)
                rows.append(row.embeddings)
            tokens = torch.from_numpy(np.stack(rows)).float()
            yield torch.unflatten(tokens, 1, (-1, self.spec.architecture.encoder.width))

    def embeddings(self, inputs: Tensor) -> Tensor:
        # A few pictures at a time keep each step's intermediates in the CPU's cache.
        parts = inputs.split(self._at_once(len(inputs)))
        if self._frozen is None:
            return torch.cat([forward(x, self.weights, self.spec.architecture)[1] for x in parts])
        return torch.cat(list(map(self._after_frozen, parts)))

    def _at_once(self, batch: int) -> int:
        values = self.spec.num_patches * self.spec.architecture.encoder.width
        return (
            max(1, VALUES_PER_CORE * torch.get_num_threads() // values)
            if self.device == "cpu"
            else batch
        )

    def _after_frozen(self, tokens: Tensor) -> Tensor:
        own = self.spec.architecture
        weights = replace(self.weights, blocks=self.weights.blocks[-self._trained :])
        rest = replace(own, encoder=replace(own.encoder, depth=self._trained))
        return from_tokens(tokens, self.spec.preprocessing.size, weights, rest)[1]

    def logits(self, inputs: Tensor) -> Tensor:
        return self.head.logits(self.embeddings(inputs))


def _in_bfloat16(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Only the product is rounded. The weights stay wide, so that small steps add up."""
    product = torch.nn.functional.linear(x.bfloat16(), weight.bfloat16())
    return product.float() if bias is None else product + bias


class FromScratch(PixelTask):
    def start(self) -> None:
        fresh = initial_five_tensors(self.spec, len(self.split.classes), self.recipe.seed)
        self.parameters = {name: tensor.to(self.device) for name, tensor in fresh.items()}

    def embeddings(self, inputs: Tensor) -> Tensor:
        architecture = self.spec.architecture
        weights = assemble(pack(**self.parameters), architecture.encoder.depth)
        return forward(inputs, weights, architecture)[1]

    def logits(self, inputs: Tensor) -> Tensor:
        heads = self.spec.architecture.encoder.num_heads
        return vit_classify(inputs, **self.parameters, num_heads=heads)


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
