"""From what the user typed to a weights file on disk."""

import os
import re
from pathlib import Path

from vitcli.checkpoints.checkpoint import COMPANIONS
from vitcli.checkpoints.tensor_files import PICKLE_SUFFIXES, read_json, shards_of
from vitcli.errors import WeightsError

# In the order that transformers tries them.
WEIGHTS_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
WEIGHTS_PATTERNS = (
    ("model.safetensors", "model-*.safetensors"),
    ("pytorch_model.bin", "pytorch_model-*.bin"),
)
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?")


def locate(name: str) -> Path:
    path = Path(name).expanduser()
    if os.path.isdir(path):
        if found := _weights_in(path):
            return found
        raise WeightsError(
            f"{path}: holds none of {', '.join(WEIGHTS_NAMES)}. Name the file itself."
        )
    if os.path.exists(path):
        return path
    on_hub = HUB_NAME.fullmatch(name)
    if on_hub is None or path.suffix in (".safetensors", ".json", *PICKLE_SUFFIXES):
        raise WeightsError(
            f"{name}: no such file or folder. Check the path, or give a hub name such as "
            "google/vit-base-patch16-224."
        )
    return _from_hub(*on_hub.groups())


def _weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHTS_NAMES if (folder / name).exists()), None)


def _whole_weights_in(folder: Path) -> Path | None:
    present = (folder / name for name in WEIGHTS_NAMES if (folder / name).exists())
    return next((path for path in present if all(map(Path.exists, shards_of(path)))), None)


def _has_companions(folder: Path) -> bool:
    """Another library may have fetched only the files that it needed."""
    config = read_json(folder / "config.json")
    needed = [] if "architecture" in config else ["*processor_config.json"]
    if config.get("architectures") in (["CLIPModel"], ["SiglipModel"]):
        needed += ["tokenizer.json", "tokenizer_config.json"]
    return all(any(folder.glob(pattern)) for pattern in needed)


def _downloaded(repository: str, revision: str) -> Path | None:
    """Looks into the hub's cache itself: importing its client would slow one picture by a fifth."""
    from huggingface_hub.constants import HF_HUB_CACHE

    home = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    branch = home / "refs" / revision
    folder = home / "snapshots" / (branch.read_text() if branch.is_file() else revision)
    is_usable = (folder / "config.json").exists() and _has_companions(folder)
    return _whole_weights_in(folder) if is_usable else None


def _from_hub(repository: str, revision: str | None) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    try:
        if found := _downloaded(repository, revision or "main"):
            return found
        from huggingface_hub import snapshot_download

        for patterns in (COMPANIONS, *WEIGHTS_PATTERNS):
            folder = snapshot_download(repository, revision=revision, allow_patterns=list(patterns))
            if patterns != COMPANIONS and (found := _whole_weights_in(Path(folder))):
                return found
    except Exception as error:  # the hub's client raises errors of several libraries
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise WeightsError(
            f"{repository}: is not a local path and could not be downloaded ({cause}). "
            "Check the name and the network; a private model needs `hf auth login`."
        ) from error
    raise WeightsError(f"{repository}: has none of {', '.join(WEIGHTS_NAMES)}. Choose another.")
