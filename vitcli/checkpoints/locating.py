"""From what the user typed to a weights file on disk."""

import os
import re
from contextlib import suppress
from pathlib import Path

from vitcli.checkpoints.checkpoint import COMPANIONS
from vitcli.checkpoints.huggingface import supported_family
from vitcli.checkpoints.tensor_files import PICKLE_SUFFIXES, read_json, shards_of
from vitcli.checkpoints.timm import supported_arguments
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


def _downloaded(repository: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repository, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return _whole_weights_in(folder) if _has_companions(folder) else None


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import model_info, snapshot_download

    def fetch(patterns: tuple[str, ...]) -> Path:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))

    _refuse_unsupported(fetch(COMPANIONS) / "config.json")
    for patterns in WEIGHTS_PATTERNS:
        if found := _whole_weights_in(fetch(patterns)):
            return found
    # Where the hub fails, the client may hand back a partial folder. This raises the cause.
    model_info(repository, revision=revision)
    raise WeightsError(f"{repository}: has none of {', '.join(WEIGHTS_NAMES)}. Choose another.")


def _refuse_unsupported(path: Path) -> None:
    config = read_json(path) if path.exists() else {}
    check = supported_arguments if "architecture" in config else supported_family
    # A five-tensor or vitcli file needs no config, and a malformed one is the reader's to report.
    with suppress(LookupError, TypeError, AttributeError):
        check(path, config)


def _from_hub(repository: str, revision: str | None) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    try:
        return _downloaded(repository, revision) or _download(repository, revision)
    except WeightsError:
        raise
    except Exception as error:  # the hub's client raises errors of several libraries
        raise WeightsError(
            f"{repository}: is not a local path and could not be downloaded: "
            f"{_explain(error, revision)}"
        ) from error


def _explain(error: BaseException, revision: str | None) -> str:
    from huggingface_hub import errors

    # A gated repository is a kind of missing one, so it comes first.
    explanations = {
        errors.GatedRepoError: "it is gated. Ask for access on its page, then run `hf auth login`.",
        errors.RepositoryNotFoundError: (
            "the hub has no such model, or it is private. Check the name, or run `hf auth login`."
        ),
        errors.RevisionNotFoundError: f"it has no revision {revision}. Check what follows the @.",
        errors.OfflineModeIsEnabled: "offline mode is on. Unset HF_HUB_OFFLINE.",
    }
    for kind, explanation in explanations.items():
        if isinstance(error, kind):
            return explanation
    # The client wraps most failures in one that says only that the files are not in its cache.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return _explain(error.__cause__, revision)
    cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return f"{cause}. Check the name, the network and the disk."
