"""Choosing the reader for a checkpoint."""

import os
from dataclasses import replace

from vitcli.checkpoints.checkpoint import Checkpoint
from vitcli.checkpoints.five_tensor import read_five_tensor
from vitcli.checkpoints.huggingface import read_huggingface
from vitcli.checkpoints.locating import locate
from vitcli.checkpoints.native import FORMAT_KEY, read_native
from vitcli.checkpoints.tensor_files import TensorFiles, read_json
from vitcli.checkpoints.timm import read_timm
from vitcli.errors import VitcliError, WeightsError
from vitcli.spec import Overrides

FIVE_TENSOR_SIGNS = {"w_proj", "blocks_weights", "w_head"}

Weights = str | os.PathLike[str] | Checkpoint


def open_checkpoint(weights: Weights, overrides: Overrides | None = None) -> Checkpoint:
    """Read and check a checkpoint's description."""
    overrides = overrides or Overrides()
    if isinstance(weights, Checkpoint):
        if overrides != Overrides():
            raise TypeError("an opened checkpoint takes no more settings")
        return weights
    return replace(_read(os.fspath(weights), overrides), overrides=overrides)


def _read(name: str, overrides: Overrides) -> Checkpoint:
    files = TensorFiles(locate(name))
    if FORMAT_KEY in files.metadata:
        return read_native(name, files, overrides)
    if FIVE_TENSOR_SIGNS & files.infos.keys():
        return read_five_tensor(name, files, overrides)
    path = files.path.with_name("config.json")
    if not path.exists():
        raise WeightsError(
            f"{files.path}: is not a five-tensor or vitcli model, and has no config.json beside "
            "it. Put the checkpoint's config.json and preprocessor_config.json in its folder."
        )
    config = read_json(path)
    reader = read_timm if "architecture" in config else read_huggingface
    try:
        return reader(name, files, path, config, overrides)
    except VitcliError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise WeightsError(
            f"{path.parent}: a value in its config files is missing or malformed ({error!r}). "
            "Restore the files that were saved with the weights."
        ) from error
