"""How a backbone is run for training: on whole pictures, and as fast as does no harm."""

import logging
from dataclasses import replace

import numpy as np

from vitcli.checkpoints import Checkpoint, open_checkpoint
from vitcli.engines import LoadedModel
from vitcli.engines.choosing import uses_openvino
from vitcli.spec import Pooling, Precision, Resize
from vitcli.vectors import Array, Tensors

GROWTH = 1.25
# Of the spread between the pictures compared, feature by feature.
MAX_FEATURE_ERROR = 0.1
AFTER_THE_BLOCKS = ("final_norm.", "pool.", "probe", "pooled_norm.", "projection.", "head.")

log = logging.getLogger(__name__)


def seeing_whole_pictures(model: LoadedModel, may_grow: bool) -> LoadedModel:
    """Stretching in place of the checkpoint's centre crop, unless the user chose how to resize."""
    own, checkpoint = model.spec.preprocessing, model.checkpoint
    zooms = own.resize_to not in (None, own.size)
    if checkpoint.overrides.resize or not (zooms or own.resize == Resize.CROP):
        return model
    # Things look smaller without the crop's zoom, which costs accuracy unless the input grows.
    if may_grow and zooms and checkpoint.origins.get("size") not in (None, "--size", "metadata"):
        height, width = (round(GROWTH * n) * model.spec.architecture.patch for n in model.spec.grid)
        larger = replace(checkpoint.overrides, size=(height, width))
        checkpoint = open_checkpoint(checkpoint.name, larger)
        own = checkpoint.spec.preprocessing
    whole = replace(own, resize=Resize.STRETCH, resize_to=own.size)
    return _with(model, replace(checkpoint, spec=replace(checkpoint.spec, preprocessing=whole)))


def lossy_form(model: LoadedModel, device: str) -> LoadedModel | None:
    """In bfloat16 on the compiled engine, which stays with float32 on a CPU that lacks it."""
    options = model.options
    if (
        not uses_openvino(options, device)
        or model.spec.stages
        or options.precision != Precision.FLOAT32
    ):
        return None
    return replace(
        model,
        loader=replace(model.loader, fast_decode=True),
        options=replace(options, precision=Precision.BFLOAT16),
    )


def is_faithful(lossy: dict[str, Array], exact: dict[str, Array]) -> bool:
    """Rounding is harmless unless the pictures differ by little more than it."""
    truth = np.stack(list(exact.values()))
    errors = np.stack([lossy[digest] for digest in exact]) - truth
    error = np.sqrt((errors**2).mean(0)) / truth.std(0).clip(1e-12)
    log.debug("Lossy features are off by %.3f of their spread.", np.median(error))
    return bool(np.median(error) < MAX_FEATURE_ERROR)


def first_blocks(model: LoadedModel, tensors: Tensors, depth: int) -> LoadedModel:
    """A model whose embedding is every token that leaves block `depth`."""
    spec, own = model.spec, model.spec.architecture
    architecture = replace(
        own, encoder=replace(own.encoder, depth=depth), pooling=Pooling.ALL_TOKENS
    )
    width = (own.prefix_tokens + spec.num_patches) * own.encoder.width
    spec = replace(spec, architecture=architecture, embedding_width=width, num_classes=0)
    kept = {name: t for name, t in tensors.items() if not name.startswith(AFTER_THE_BLOCKS)}
    return _with(model, replace(model.checkpoint, spec=spec, read_tensors=lambda: kept))


def _with(model: LoadedModel, checkpoint: Checkpoint) -> LoadedModel:
    return replace(model, checkpoint=checkpoint, loader=replace(model.loader, spec=checkpoint.spec))
