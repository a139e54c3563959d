"""Tensor files: their headers without torch, their contents with it."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from vitcli.errors import WeightsError
from vitcli.storage.atomic import write_whole
from vitcli.storage.pinning import PinnedFile
from vitcli.vectors import Tensors

FLOAT_DTYPES = ("F16", "BF16", "F32", "F64")
PICKLE_SUFFIXES = (".bin", ".pt", ".pth")
LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: str
    file: PinnedFile


class TensorFiles:
    """One weights file, or the shards that an index lists."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, str] = {}
        self.infos: dict[str, TensorInfo] = {}
        self.pinned: list[PinnedFile] = []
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
            inside = [name for name in wanted if self.infos[name].file is shard]
            with shard.unchanged():
                if _first_bytes(shard.path)[8:9] == b"{":
                    with safe_open(shard.path, framework="pt", backend="pread") as file:
                        tensors |= {name: file.get_tensor(name) for name in inside}
                else:
                    state = _unpickle(shard.path)
                    tensors |= {name: state[name] for name in inside}
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise WeightsError(
                    f"{self.path}: tensor {name} holds NaN or infinity. "
                    "Use a checkpoint from before the training diverged, or download it again."
                )
        return tensors

    def is_all_zero(self, name: str) -> bool:
        shard = self.infos[name].file.path
        if _first_bytes(shard)[8:9] != b"{":
            return not _unpickle(shard)[name].any()
        # numpy has no bfloat16, so look at the bytes.
        with shard.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start, end = header[name]["data_offsets"]
            file.seek(start, os.SEEK_CUR)
            chunks = (file.read(min(end - at, 1 << 16)) for at in range(start, end, 1 << 16))
            return not any(chunk.strip(b"\0") for chunk in chunks)

    def _list_safetensors(self, pinned: PinnedFile, start: bytes) -> None:
        shard = pinned.path
        try:
            with safe_open(shard, framework="numpy", backend="pread") as file:
                self.metadata |= file.metadata() or {}
                for name in file.keys():  # noqa: SIM118 (not a mapping)
                    view = file.get_slice(name)
                    self.infos[name] = TensorInfo(tuple(view.get_shape()), view.get_dtype(), pinned)
        except (SafetensorError, OSError) as error:
            if start[8:9] == b"{":
                cause = f"is truncated or damaged ({error}). Download or copy it again."
            elif start.startswith((b"PK\3\4", b"\x80")):
                cause = (
                    "is a pickle (torch.save), not safetensors. Convert it with "
                    "safetensors.torch.save_file, or keep it as pytorch_model.bin beside its "
                    "config.json."
                )
            else:
                cause = (
                    "is not a safetensors file. Give --weights a checkpoint, folder or hub name."
                )
            raise WeightsError(f"{shard}: {cause}") from error

    def _list_pickle(self, pinned: PinnedFile) -> None:
        names = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64"}
        for name, tensor in _unpickle(pinned.path, only_shapes=True).items():
            dtype = str(tensor.dtype).removeprefix("torch.")
            self.infos[name] = TensorInfo(tuple(tensor.shape), names.get(dtype, dtype), pinned)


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


def _unpickle(path: Path, only_shapes: bool = False) -> Tensors:
    import torch

    try:
        mapped = only_shapes and _first_bytes(path).startswith(b"PK")
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # the unpickler raises many kinds
        raise WeightsError(
            f"{path}: is damaged, or is a pickle that holds more than tensors and could run "
            "code. Use the checkpoint's safetensors file."
        ) from error
    for wrapper in ("state_dict", "model"):
        if isinstance(state, dict) and isinstance(state.get(wrapper), dict):
            state = state[wrapper]
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise WeightsError(f"{path}: is not a state dict. Save the model's state_dict().")
    return state
