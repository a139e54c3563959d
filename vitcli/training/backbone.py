"""The backbone as training uses it: on whole pictures, or cut off before the tuned blocks."""

import logging
from dataclasses import replace

from vitcli.checkpoints import Checkpoint, open_checkpoint
from vitcli.engines import LoadedModel
from vitcli.spec import Pooling, Resize
from vitcli.vectors import Tensors

# Accuracy rises with the patches on a side, but past this attention takes most of the time.
MOST_PATCHES_A_SIDE = 28
AFTER_THE_BLOCKS = ("final_norm.", "pool.", "probe", "pooled_norm.", "projection.", "head.")

log = logging.getLogger(__name__)


def seeing_whole_pictures(model: LoadedModel, may_grow: bool) -> LoadedModel:
    """Stretching in place of the checkpoint's centre crop, unless the user chose how to resize."""
    own, checkpoint = model.spec.preprocessing, model.checkpoint
    crops = own.resize == Resize.CROP or own.resize_to not in (None, own.size)
    if checkpoint.overrides.resize or not crops:
        return model
    side = min(*checkpoint.stored_grid, MOST_PATCHES_A_SIDE)
    # Only a backbone that has learnt on larger pictures gains from them.
    if may_grow and side > max(model.spec.grid) and not checkpoint.overrides.size:
        pixels, work = side * model.spec.architecture.patch, side**2 / model.spec.num_patches
        log.info(
            "Pictures are seen at %d pixels, which is more accurate. With --size %d, training and "
            "the model are about %.0f times as fast.",
            *(pixels, own.size[0], work),
        )
        larger = replace(checkpoint.overrides, size=(pixels, pixels))
        checkpoint = open_checkpoint(checkpoint.name, larger)
        own = checkpoint.spec.preprocessing
    whole = replace(own, resize=Resize.STRETCH, resize_to=own.size)
    return _with(model, replace(checkpoint, spec=replace(checkpoint.spec, preprocessing=whole)))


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
