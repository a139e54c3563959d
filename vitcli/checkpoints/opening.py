"""Choosing the reader for a checkpoint."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from vitcli.checkpoints.adapters import ADAPTER_NAMES, Adapter
from vitcli.checkpoints.bases import Base, borrowed_config, find_base, overlay_on, own_config
from vitcli.checkpoints.checkpoint import Checkpoint
from vitcli.checkpoints.configs import ConfigFile, config_beside
from vitcli.checkpoints.five_tensor import read_five_tensor
from vitcli.checkpoints.huggingface import read_huggingface
from vitcli.checkpoints.locating import locate
from vitcli.checkpoints.native import FORMAT_KEY, read_native
from vitcli.checkpoints.open_clip import read_open_clip
from vitcli.checkpoints.tensor_files import EMA_ENTRY, TensorFiles
from vitcli.checkpoints.timm import read_timm
from vitcli.checkpoints.timm_training import suggested_base
from vitcli.errors import UsageError, VitcliError, WeightsError
from vitcli.model.shapes import FIVE_TENSORS
from vitcli.spec import Overrides, Scoring

FIVE_TENSOR_SIGNS = {"w_proj", "blocks_weights", "w_head"}
READERS = {"timm": read_timm, "transformers": read_huggingface, "open_clip": read_open_clip}

Weights = str | os.PathLike[str] | Checkpoint

log = logging.getLogger(__name__)


def open_checkpoint(weights: Weights, overrides: Overrides | None = None) -> Checkpoint:
    """Read and check a checkpoint's description."""
    overrides = overrides or Overrides()
    if isinstance(weights, Checkpoint):
        if overrides != Overrides():
            raise TypeError("an opened checkpoint takes no more settings")
        return weights
    name = os.fspath(weights)
    files = TensorFiles(locate(name))
    checkpoint = replace(_read(name, files, overrides), overrides=overrides)
    if files.entry:
        is_ema = files.entry == EMA_ENTRY
        taken = f"{'the EMA weights' if is_ema else 'the weights without EMA'}, from {files.entry}"
        log.info("%s: took %s.", name, taken)
        checkpoint = replace(
            checkpoint,
            taken=checkpoint.taken | {"entry": taken},
            choices=checkpoint.choices + (EMA_ENTRY,) * is_ema,
        )
    return _rescored(checkpoint, overrides.scoring) if overrides.scoring else checkpoint


def _read(name: str, own: TensorFiles, overrides: Overrides) -> Checkpoint:
    if FORMAT_KEY in own.metadata:
        if overrides.base:
            raise UsageError(f"{name}: is a whole vitcli model. Leave out --base.")
        return read_native(name, own, overrides)
    with _blaming_configs(own.path.parent):
        adapter = Adapter.beside(own.path) if own.path.name in ADAPTER_NAMES else None
        if base := find_base(own, adapter, overrides.base):
            return _read_on_base(name, own, adapter, base, overrides)
        return _read_described(name, own, config_beside(own.path), overrides)


def _read_on_base(
    name: str, own: TensorFiles, adapter: Adapter | None, base: Base, overrides: Overrides
) -> Checkpoint:
    if not adapter and (config := own_config(own, base)):
        checkpoint = _read_described(name, own, config, overrides)
        files = (*checkpoint.files, *base.files.pinned)
        return replace(checkpoint, files=files, base=base.name)
    if FIVE_TENSOR_SIGNS & base.files.infos.keys() and not own.infos.keys() <= set(FIVE_TENSORS):
        raise WeightsError(
            f"--base {base.name}: is a five-tensor model, and {name} is not. "
            "Name the model that it was trained from."
        )
    overlay = overlay_on(base, own, adapter)
    if base.config:
        # What the new model leaves unused of its base must at least belong to that base.
        whole = replace(base.config, folders=(*base.config.folders, own.path.parent))
        _read_described(base.name, base.files, whole, overrides)
    elif not FIVE_TENSOR_SIGNS & base.files.infos.keys():
        raise WeightsError(f"--base {base.name}: has no config.json. Name a whole checkpoint.")
    config = own_config(own, base) or borrowed_config(overlay, base, adapter is not None)
    checkpoint = _read_described(name, overlay, config, overrides)
    made_of = f"{own.path.name} over {base.name}"
    if not adapter and (kept := sorted(overlay.spare)):
        made_of += f", which supplies {kept[0]}" + f" and {len(kept) - 1} more" * (len(kept) > 1)
    log.info("%s: using %s.", name, made_of)
    return replace(checkpoint, base=base.name, taken={"tensors": made_of})


def _read_described(
    name: str, files: TensorFiles, config: ConfigFile | None, overrides: Overrides
) -> Checkpoint:
    if FIVE_TENSOR_SIGNS & files.infos.keys():
        return read_five_tensor(name, files, overrides)
    if any(".lora_" in key for key in files.infos):
        raise WeightsError(
            f"{files.path}: holds LoRA factors, whose scale is in an adapter_config.json. "
            "Save the adapter with PEFT's save_pretrained(), and name that folder."
        )
    if config is None:
        raise WeightsError(
            f"{files.path}: is not a five-tensor or vitcli model, and no config.json beside it "
            "describes it. Name the model that it was trained from, as in --base "
            f"{suggested_base(files) or 'google/vit-base-patch16-224'}."
        )
    return READERS[config.library](name, files, config, overrides)


@contextmanager
def _blaming_configs(folder: Path) -> Iterator[None]:
    try:
        yield
    except VitcliError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, re.error) as error:
        raise WeightsError(
            f"{folder}: a value in its config files is missing or malformed ({error!r}). "
            "Restore the files that were saved with the weights."
        ) from error


def _rescored(checkpoint: Checkpoint, scoring: Scoring) -> Checkpoint:
    spec = checkpoint.spec
    text = spec.text and replace(spec.text, scoring=scoring)
    if (spec.text or spec).scoring != scoring or (spec.num_classes and spec.scoring != scoring):
        spec = replace(spec, scoring=scoring, text=text, thresholds=())
        checkpoint = replace(checkpoint, spec=spec, choices=(*checkpoint.choices, scoring))
    return replace(checkpoint, origins=checkpoint.origins | {"scoring": "--scoring"})
