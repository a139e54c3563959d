"""Completing an adapter, a bare state dict or a Trainer's checkpoint from its base."""

import os
from dataclasses import dataclass, replace

from vitcli.checkpoints.adapters import ADAPTER_CONFIG, ADAPTER_NAMES, MERGE, Adapter
from vitcli.checkpoints.configs import ConfigFile, config_beside
from vitcli.checkpoints.locating import locate, weights_in
from vitcli.checkpoints.native import FORMAT_KEY
from vitcli.checkpoints.overlay import Overlay
from vitcli.checkpoints.tensor_files import TensorFiles
from vitcli.checkpoints.timm_training import with_base_preprocessing, with_training_options
from vitcli.errors import WeightsError

# Five-tensor metadata that is about one head, and about one run of training.
ABOUT_THE_HEAD = ("labels", "scoring", "thresholds")
ABOUT_TRAINING = "vitcli_"


@dataclass(frozen=True)
class Base:
    name: str
    """Absolute, if it is a path."""
    files: TensorFiles
    config: ConfigFile | None


def find_base(own: TensorFiles, adapter: Adapter | None, given: str | None) -> Base | None:
    """The given one, else for an adapter the model in its folder, else the one that it names."""
    folder = own.path.parent
    beside = weights_in(folder, adapters=False) if adapter else None
    name = given or (str(folder) if beside else adapter and adapter.named_base)
    if not name and adapter:
        raise WeightsError(
            f"{adapter.file.path}: names no base. Give --base the model that it was trained from."
        )
    if not name:
        return None
    try:
        path = locate(name, adapters=False)
    except WeightsError as error:
        what = "--base" if given else f"{own.path}: give its base with --base. It names"
        raise WeightsError(f"{what} {error}") from error
    is_adapted = path.with_name(ADAPTER_CONFIG).exists()
    if path.name in ADAPTER_NAMES or (is_adapted and not path.parent.samefile(folder)):
        raise WeightsError(f"--base {name}: has an adapter of its own. {MERGE}")
    files = TensorFiles(path)
    if FORMAT_KEY in files.metadata:
        raise WeightsError(
            f"--base {name}: is a vitcli model, whose tensors have been rearranged. "
            "Name the checkpoint that it was made from."
        )
    local = os.path.expanduser(name)
    return Base(
        os.path.abspath(local) if os.path.exists(local) else name, files, config_beside(path)
    )


def overlay_on(base: Base, own: TensorFiles, adapter: Adapter | None) -> Overlay:
    overlay = Overlay(own, base.files)
    if adapter:
        adapter.lay_over(overlay)
        return overlay
    for name in own.infos:
        overlay.put(name, name)
    dropped = (ABOUT_TRAINING, *(ABOUT_THE_HEAD if overlay.has_new_head() else ()))
    inherited = {k: v for k, v in base.files.metadata.items() if not k.startswith(dropped)}
    overlay.metadata = inherited | own.metadata
    return overlay


def own_config(own: TensorFiles, base: Base) -> ConfigFile | None:
    """The config that was saved with the fine-tuned tensors, with the base's preprocessing."""
    config = config_beside(own.path)
    if not config or not base.config or config.path.samefile(base.config.path):
        return None
    if config.library == base.config.library == "timm":  # it has no processor file
        config = with_base_preprocessing(config, base.config)
    return replace(config, folders=(*config.folders, *base.config.folders))


def borrowed_config(overlay: Overlay, base: Base, is_adapter: bool) -> ConfigFile | None:
    if not (config := base.config):
        return None
    folder = overlay.path.parent
    # transformers takes a model and the adapter in its folder for one, with one config.
    is_one_model = is_adapter and folder.samefile(config.path.parent)
    is_new = overlay.has_other_classes() if is_one_model else overlay.has_new_head()
    folders = (folder, *config.folders)
    borrowed = replace(config, folders=folders, is_borrowed=True, describes_head=not is_new)
    return with_training_options(borrowed, overlay)
