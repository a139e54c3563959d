"""From what the user typed to a weights file on disk."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vitcli.checkpoints.adapters import ADAPTER_CONFIG, ADAPTER_NAMES, refuse_other_adapters
from vitcli.checkpoints.checkpoint import COMPANIONS
from vitcli.checkpoints.configs import OPEN_CLIP_CONFIG, config_in
from vitcli.checkpoints.huggingface_config import supported_family
from vitcli.checkpoints.open_clip import supported_towers
from vitcli.checkpoints.tensor_files import PICKLE_SUFFIXES, read_json, shards_of
from vitcli.checkpoints.timm_architectures import supported_arguments
from vitcli.errors import WeightsError

# In the order that transformers, and then open_clip, tries them.
WEIGHTS_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.bin",
)
WEIGHTS_PATTERNS = (
    ("model.safetensors", "model-*.safetensors"),
    ("pytorch_model.bin", "pytorch_model-*.bin"),
    ("open_clip_model.safetensors",),
    ("open_clip_pytorch_model.bin",),
)
WEIGHTS_SUFFIXES = (".safetensors", *PICKLE_SUFFIXES)
CHECKS = {
    "timm": supported_arguments,
    "transformers": supported_family,
    "open_clip": supported_towers,
}
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?")


def locate(name: str, adapters: bool = True) -> Path:
    """An adapter that lies beside a model is part of it, so that is the file that is found."""
    path = Path(name).expanduser()
    if os.path.isdir(path):
        if found := weights_in(path, adapters):
            return found
        raise WeightsError(f"{path}: {_advice_for_folder(path)}")
    if os.path.exists(path):
        return (adapters and path.name in WEIGHTS_NAMES and _adapter_in(path.parent)) or path
    on_hub = HUB_NAME.fullmatch(name)
    if on_hub is None or path.suffix in (".json", *WEIGHTS_SUFFIXES):
        raise WeightsError(
            f"{name}: no such file or folder. Check the path, or give a hub name such as "
            "google/vit-base-patch16-224."
        )
    return _from_hub(*on_hub.groups())


def weights_in(folder: Path, adapters: bool = True) -> Path | None:
    if adapters and (adapter := _adapter_in(folder)):
        return adapter
    return next(_present(folder, WEIGHTS_NAMES), None)


def _present(folder: Path, names: tuple[str, ...]) -> Iterator[Path]:
    return (folder / name for name in names if (folder / name).exists())


def _adapter_in(folder: Path) -> Path | None:
    adapter = next(_present(folder, ADAPTER_NAMES), None)
    if adapter is None and (folder / ADAPTER_CONFIG).exists():
        raise WeightsError(
            f"{folder}: has an {ADAPTER_CONFIG} but no {ADAPTER_NAMES[0]}. Restore that file, or "
            "remove the config to run the model without its adapter."
        )
    return adapter


def _advice_for_folder(folder: Path) -> str:
    if (folder / ADAPTER_CONFIG).exists():
        return "holds only an adapter. Name a whole model."
    steps = [path for path in folder.glob("checkpoint-*") if path.name[11:].isdecimal()]
    if last := max(steps, key=lambda path: int(path.name[11:]), default=None):
        state = last / "trainer_state.json"
        best = state.exists() and read_json(state).get("best_model_checkpoint")
        best = best and folder / Path(str(best)).name
        which = f"{best} was its best" if best in steps else f"{last} is its last"
        return f"is a Trainer's output folder. Name one of its checkpoints: {which}."
    files = [path for path in sorted(folder.glob("*")) if path.suffix in WEIGHTS_SUFFIXES]
    inner = [path.parent for path in sorted(folder.glob("*/*config.json"))]
    found = sorted([*files, *inner], key=lambda path: "best" not in path.name)
    advice = f"Name the weights themselves, such as {found[0]}" if found else "Check the path"
    return f"holds no {WEIGHTS_NAMES[0]} or other file of a usual name. {advice}."


def _whole_weights_in(folder: Path) -> Path | None:
    names = ADAPTER_NAMES if (folder / ADAPTER_CONFIG).exists() else WEIGHTS_NAMES
    return next((p for p in _present(folder, names) if all(map(Path.exists, shards_of(p)))), None)


def _has_companions(weights: Path) -> bool:
    """Another library may have fetched only the files that it needed."""
    if weights.name.startswith("open_clip"):
        needed = [OPEN_CLIP_CONFIG]
    elif weights.name in ADAPTER_NAMES:
        needed = []
    elif not (path := weights.with_name("config.json")).exists():
        return False
    else:
        config = read_json(path)
        needed = [] if "architecture" in config else ["*processor_config.json"]
        if config.get("architectures") in (["CLIPModel"], ["SiglipModel"]):
            needed += ["tokenizer.json", "tokenizer_config.json"]
    return all(any(weights.parent.glob(pattern)) for pattern in needed)


def _downloaded(repository: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", ADAPTER_CONFIG, OPEN_CLIP_CONFIG):
        if isinstance(config := try_to_load_from_cache(repository, name, revision=revision), str):
            found = _whole_weights_in(Path(config).parent)
            return found if found and _has_companions(found) else None
    return None


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import model_info, snapshot_download

    def fetch(patterns: tuple[str, ...]) -> Path:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))

    _refuse_unsupported(folder := fetch(COMPANIONS))
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    for patterns in zip(ADAPTER_NAMES) if is_adapter else WEIGHTS_PATTERNS:
        if found := _whole_weights_in(fetch(patterns)):
            return found
    # Where the hub fails, the client may hand back a partial folder. This raises the cause.
    model_info(repository, revision=revision)
    raise WeightsError(f"{repository}: has none of {', '.join(WEIGHTS_NAMES)}. Choose another.")


def _refuse_unsupported(folder: Path) -> None:
    if (adapter := folder / ADAPTER_CONFIG).exists():
        refuse_other_adapters(adapter, read_json(adapter))
    # A five-tensor or vitcli file needs no config, and a malformed one is the reader's to report.
    if config := config_in(folder):
        with suppress(LookupError, TypeError, AttributeError):
            CHECKS[config.library](config.path, config.values)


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
