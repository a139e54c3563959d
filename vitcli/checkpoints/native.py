"""vitcli's own model file: one safetensors file whose metadata describes it."""

import hashlib
import math
from dataclasses import replace
from pathlib import Path

import msgspec

from vitcli.checkpoints.checkpoint import Checkpoint, TextSource
from vitcli.checkpoints.settings import flag_for, refuse_other_architecture
from vitcli.checkpoints.tensor_files import TensorFiles, save_tensors
from vitcli.errors import UsageError, WeightsError
from vitcli.spec import ModelSpec, Overrides
from vitcli.vectors import Tensors

FORMAT_KEY = "vitcli_format"
FORMAT_VERSION, OLDER_VERSIONS = "2", ("1",)
TEXT = "text."
TOKENIZER = "tokenizer"
SETTINGS = ("size", "mean", "std", "resize", "resample")


def save_native(path: Path, spec: ModelSpec, tensors: Tensors, text: TextSource | None) -> None:
    import torch

    tensors = dict(tensors)
    if text is not None:
        tensors |= {TEXT + name: tensor for name, tensor in text.read_tensors().items()}
        tokenizer = bytearray(text.read_tokenizer().encode())
        tensors[TOKENIZER] = torch.frombuffer(tokenizer, dtype=torch.uint8)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    metadata = {
        FORMAT_KEY: FORMAT_VERSION,
        "spec": msgspec.json.encode(spec).decode(),
        "shapes": msgspec.json.encode(shapes).decode(),
    }
    save_tensors(path, tensors, metadata | {"checksum": _checksum(metadata)})


def _checksum(metadata: dict[str, str]) -> str:
    return hashlib.sha256((metadata["spec"] + metadata["shapes"]).encode()).hexdigest()


def read_native(name: str, files: TensorFiles, overrides: Overrides) -> Checkpoint:
    if (version := files.metadata[FORMAT_KEY]) not in (FORMAT_VERSION, *OLDER_VERSIONS):
        raise WeightsError(f"{files.path}: is in format {version!r}. Upgrade vitcli to read it.")
    try:
        if files.metadata["checksum"] != _checksum(files.metadata):
            raise ValueError("its checksum differs")
        spec = msgspec.json.decode(files.metadata["spec"], type=ModelSpec)
        shapes = msgspec.json.decode(files.metadata["shapes"], type=dict[str, tuple[int, ...]])
    except (KeyError, ValueError) as error:
        raise WeightsError(
            f"{files.path}: its metadata is damaged ({error}). Remake it."
        ) from error
    found = {key: info.shape for key, info in files.infos.items()}
    for key in sorted(shapes.keys() | found.keys()):
        if found.get(key) != shapes.get(key):
            raise WeightsError(
                f"{files.path}: tensor {key} is {found.get(key, 'missing')}, where its metadata "
                f"says {shapes.get(key, 'absent')}. Remake the file."
            )
    refuse_other_architecture(name, spec.architecture, overrides)
    for setting in SETTINGS:
        if getattr(overrides, setting) not in (None, getattr(spec.preprocessing, setting)):
            raise UsageError(
                f"{name}: its {setting} was fixed when it was made. Leave out "
                f"{flag_for(setting)}, or give it to `vitcli train` or `vitcli optimize`."
            )
    origins = dict.fromkeys(
        (*SETTINGS, "white_level", "num_heads", "channels", "labels"), "metadata"
    )
    if level := overrides.white_level:  # it describes the pictures, not the model
        spec = replace(spec, preprocessing=replace(spec.preprocessing, white_level=level))
        origins["white_level"] = flag_for("white_level")
    text_names = [key for key in found if key.startswith(TEXT)]
    image_names = [key for key in found if not key.startswith(TEXT) and key != TOKENIZER]
    text = TextSource(
        lambda: {key.removeprefix(TEXT): value for key, value in files.read(text_names).items()},
        lambda: files.read([TOKENIZER])[TOKENIZER].numpy().tobytes().decode(),
    )
    return Checkpoint(
        name,
        spec,
        tuple(files.pinned),
        lambda: files.read(image_names),
        text=text if spec.text else None,
        parameters=sum(math.prod(found[key]) for key in image_names + text_names),
        origins=origins,
    )
