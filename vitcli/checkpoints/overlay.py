"""A base model's tensors, with those of a fine-tuned file laid over them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from vitcli.checkpoints.tensor_files import TensorFiles
from vitcli.errors import WeightsError
from vitcli.vectors import Tensors

# One tensor has other names in transformers' files and in its memory, in a backbone and in a
# classifier. These changes, in order, make them one.
RENAMINGS = {
    r"^(vit|deit|dinov2|dinov2_with_registers|vision_model|timm_model|model)\.": "",
    r"^encoder\.layer\.": "layers.",
    r"attention\.attention\.(q|k|v)(uery|ey|alue)\.": r"attention.\1_proj.",
    r"attention\.output\.dense\.": "attention.o_proj.",
    r"intermediate\.dense\.": "mlp.fc1.",
    r"output\.dense\.": "mlp.fc2.",
    r"mlp\.weights_out\.": "mlp.down_proj.",
}
# Its files hold these two as the halves of one layer.
HALVES = ("mlp.gate_proj.", "mlp.up_proj.")
HEADS = ("classifier.weight", "cls_classifier.weight", "head.weight", "w_head")


@dataclass(frozen=True)
class Change:
    """Replaces a tensor by `source`, or adds `scale * source @ factor` to it."""

    source: str
    factor: str | None = None
    scale: float | None = None


def common_name(name: str) -> str:
    for pattern, replacement in RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


class Overlay(TensorFiles):
    """Has the base's names. What the base lacks, such as a new head, keeps its own."""

    def __init__(self, own: TensorFiles, base: TensorFiles) -> None:
        self.own, self.base = own, base
        self.path, self.entry, self.metadata = own.path, own.entry, own.metadata
        self.training = own.training
        self.pinned = [*own.pinned, *base.pinned]
        self.infos = dict(base.infos)
        self.spare = set(base.infos)
        self._names = {common_name(name): name for name in base.infos}
        self._replaced: dict[str, str] = {}
        self._changes: dict[str, list[tuple[slice, Change]]] = {}

    def put(self, name: str, source: str) -> None:
        """Replace the base's tensor of that name, or add one."""
        target, rows = self._locate(name)
        if rows != slice(None):
            self._change(name, Change(source), self.own.infos[source].shape)
            return
        self._replaced[target], self.infos[target] = source, self.own.infos[source]
        self.spare.discard(target)

    def add(self, name: str, change: Change) -> None:
        shape = self.own.infos[change.source].shape
        if change.factor:
            shape = shape[:1] + self.own.infos[change.factor].shape[1:]
        self._change(name, change, shape)

    def has_new_head(self) -> bool:
        return any(
            name not in self.base.infos or self.content(name) != self.base.content(name)
            for name in HEADS
            if name in self._replaced
        )

    def has_other_classes(self) -> bool:
        heads = self.infos.keys() & HEADS
        return any(
            n not in self.base.infos or self.base.infos[n].shape != self.infos[n].shape
            for n in heads
        )

    def read(self, names: Iterable[str]) -> Tensors:
        wanted = list(names)
        own = self.own.read(self.own.infos)
        tensors = self.base.read(name for name in wanted if name not in self._replaced)
        tensors |= {name: own[self._replaced[name]] for name in wanted if name in self._replaced}
        for name in self._changes.keys() & tensors.keys():
            tensor = tensors[name] = tensors[name].float().clone()
            for rows, change in self._changes[name]:
                values = own[change.source].float()
                if change.factor:
                    values = values.flatten(1) @ own[change.factor].float().flatten(1)
                values = values.reshape(tensor[rows].shape)
                tensor[rows] = (
                    values if change.scale is None else tensor[rows] + change.scale * values
                )
        return tensors

    def content(self, name: str) -> bytes:
        """As stored, before anything is added."""
        source = self._replaced.get(name)
        return self.own.content(source) if source else self.base.content(name)

    def is_all_zero(self, name: str) -> bool:
        return name not in self._changes and super().is_all_zero(name)

    def _locate(self, name: str) -> tuple[str, slice]:
        common = common_name(name)
        for index, half in enumerate(HALVES):
            if half in common and (
                joined := self._names.get(common.replace(half, "mlp.weights_in."))
            ):
                rows = self.infos[joined].shape[0] // 2
                return joined, slice(index * rows, (index + 1) * rows)
        return self._names.get(common, common), slice(None)

    def _change(self, name: str, change: Change, shape: tuple[int, ...]) -> None:
        target, rows = self._locate(name)
        found = self.infos[target].shape if target in self.infos else ()
        if not found or (len(range(found[0])[rows]), *found[1:]) != shape:
            raise WeightsError(
                f"{self.path}: changes a tensor {name} of shape {shape}, which {self.base.path} "
                "does not have. Give --base the model that it was trained from."
            )
        self._changes.setdefault(target, []).append((rows, change))
        self.spare.discard(target)
