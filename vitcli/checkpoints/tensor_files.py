"""Tensor files: their headers without torch, their contents with it."""

import argparse
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from vitcli.errors import WeightsError
from vitcli.storage.atomic import write_whole
from vitcli.storage.pinning import PinnedFile
from vitcli.vectors import Tensors

FLOAT_DTYPES = ("F16", "BF16", "F32", "F64")
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".tar", ".ckpt")
LFS_POINTER = b"version https://git-lfs"
EMA_ENTRY = "state_dict_ema"
# Where training scripts put the tensors. timm ranks its checkpoints by the first, and loads it.
ENTRIES = (EMA_ENTRY, "state_dict", "model", "model_state_dict")
# What DataParallel and torch.compile put before every name.
WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: str
    file: PinnedFile
    key: str
    """Its name in that file."""


class _Pickled(NamedTuple):
    tensors: Tensors
    entry: str
    training: dict[str, Any]


class TensorFiles:
    """One weights file, or the shards that an index lists."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, str] = {}
        self.infos: dict[str, TensorInfo] = {}
        self.pinned: list[PinnedFile] = []
        self.spare: set[str] = set()
        """Tensors that the model may leave unused."""
        self.entry = ""
        """Of a training checkpoint: the entry that holds the tensors."""
        self.training: dict[str, Any] = {}
        """Of timm's training checkpoint: the options of that run."""
        for shard in shards_of(path):
            start = _first_bytes(shard)
            self.pinned.append(pinned := PinnedFile(shard))
            if shard.suffix in PICKLE_SUFFIXES and start[8:9] != b"{":
                self._list_pickle(pinned)
            else:
                self._list_safetensors(pinned, start)

    def read(self, names: Iterable[str]) -> Tensors:
        """Copies: a mapped tensor would change with its file."""
        wanted = list(names)
        tensors: Tensors = {}
        for shard in self.pinned:
            keys = {name: info.key for name in wanted if (info := self.infos[name]).file is shard}
            with shard.unchanged():
                if _first_bytes(shard.path)[8:9] == b"{":
                    with safe_open(shard.path, framework="pt", backend="pread") as file:
                        tensors |= {name: file.get_tensor(key) for name, key in keys.items()}
                else:
                    state = _unpickle(shard.path).tensors
                    tensors |= {name: state[key] for name, key in keys.items()}
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise WeightsError(
                    f"{self.path}: tensor {name} holds NaN or infinity. "
                    "Use a checkpoint from before the training diverged, or download it again."
                )
        return tensors

    def content(self, name: str) -> bytes:
        """A tensor's bytes, which a safetensors file gives without torch."""
        shard, key = self.infos[name].file.path, self.infos[name].key
        if _first_bytes(shard)[8:9] != b"{":
            import torch

            tensor = _unpickle(shard, mapped=True).tensors[key].detach()
            return tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes()
        with shard.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start, end = header[key]["data_offsets"]
            file.seek(start, os.SEEK_CUR)
            return file.read(end - start)

    def is_all_zero(self, name: str) -> bool:
        return not self.content(name).strip(b"\0")

    def _list_safetensors(self, pinned: PinnedFile, start: bytes) -> None:
        shard = pinned.path
        try:
            with safe_open(shard, framework="numpy", backend="pread") as file:
                self.metadata |= file.metadata() or {}
                for name in file.keys():  # noqa: SIM118 (not a mapping)
                    view = file.get_slice(name)
                    self._list(TensorInfo(tuple(view.get_shape()), view.get_dtype(), pinned, name))
        except (SafetensorError, OSError) as error:
            if start[8:9] == b"{":
                cause = f"is truncated or damaged ({error}). Download or copy it again."
            elif start.startswith((b"PK\3\4", b"\x80")):
                cause = (
                    "is a pickle (torch.save), not safetensors. End its name in .pth, or convert "
                    "it with safetensors.torch.save_file."
                )
            else:
                cause = (
                    "is not a safetensors file. Give --weights a checkpoint, folder or hub name."
                )
            raise WeightsError(f"{shard}: {cause}") from error

    def _list_pickle(self, pinned: PinnedFile) -> None:
        names = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64"}
        tensors, self.entry, self.training = _unpickle(pinned.path, mapped=True)
        for name, tensor in tensors.items():
            dtype = str(tensor.dtype).removeprefix("torch.")
            self._list(TensorInfo(tuple(tensor.shape), names.get(dtype, dtype), pinned, name))

    def _list(self, info: TensorInfo) -> None:
        name = WRAPPER_PREFIX.sub("", info.key)
        self.infos[info.key if name in self.infos else name] = info


def save_tensors(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    from safetensors.torch import save

    owned = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_whole(path, save(owned, metadata))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise WeightsError(f"{path}: {error.strerror}. Restore it from the checkpoint.") from error
    except ValueError as error:
        raise WeightsError(f"{path}: is not valid JSON ({error}). Download it again.") from error
    if not isinstance(content, dict):
        raise WeightsError(f"{path}: is not a JSON object. Download it again.")
    return content


def shards_of(index: Path) -> tuple[Path, ...]:
    """The files that an index lists; any other file is its own only shard."""
    if not index.name.endswith(".index.json"):
        return (index,)
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise WeightsError(f"{index}: has no weight_map. Download it again.")
    names = sorted(set(map(str, weight_map.values())))
    if outside := [name for name in names if Path(name).name != name]:
        raise WeightsError(f"{index}: shard {outside[0]} lies outside its folder. Fix the index.")
    return tuple(index.with_name(name) for name in names)


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise WeightsError(f"{path}: {error.strerror}. Check the path and its rights.") from error
    if not start:
        raise WeightsError(f"{path}: is empty. Download or copy it again.")
    if start.startswith(LFS_POINTER):
        raise WeightsError(f"{path}: is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    return start


def _unpickle(path: Path, mapped: bool = False) -> _Pickled:
    import torch

    try:
        mapped = mapped and _first_bytes(path).startswith(b"PK")
        with torch.serialization.safe_globals([argparse.Namespace]):  # plain data, in timm's files
            whole = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # the unpickler raises many kinds
        raise WeightsError(
            f"{path}: is damaged, or is a pickle that holds more than tensors and could run "
            "code. Use the checkpoint's safetensors file, or save only the model's state_dict()."
        ) from error
    state, taken = whole, ""
    for entry in ENTRIES:
        if isinstance(state, dict) and isinstance(state.get(entry), dict):
            state, taken = state[entry], taken or entry
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise WeightsError(f"{path}: is not a state dict. Save the model's state_dict().")
    # Other scripts' options may have the same names and other meanings.
    is_timms = "arch" in whole and isinstance(whole.get("args"), argparse.Namespace)
    return _Pickled(state, taken, vars(whole["args"]) if is_timms else {})
