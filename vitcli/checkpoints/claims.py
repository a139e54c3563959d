"""Strict loading: each tensor that a model needs is there, and each one there is used."""

import math
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from vitcli.checkpoints.tensor_files import FLOAT_DTYPES, TensorFiles
from vitcli.errors import WeightsError
from vitcli.spec import Activation, Architecture, Encoder
from vitcli.vectors import Tensors

Names = Mapping[str, tuple[str, ...]]
"""For each part of a block, the names that it may have in a family's files."""

QKV = ("qkv", "query", "key", "value")
# Parts that are one vector, where the others are layers.
VECTORS = ("scale1", "scale2", "query.bias", "value.bias")


def _member(layer: str, part: str) -> str:
    """torch's own attention has `in_proj_weight` where others have `qkv.weight`."""
    return f"{layer}_{part}" if layer.endswith(".in_proj") else f"{layer}.{part}"


class Claims:
    """Maps roles, which `folding` understands, to a file's tensors. Reads only the header."""

    def __init__(self, files: TensorFiles) -> None:
        self.files = files
        self.sources: dict[str, str] = {}

    def has(self, name: str) -> bool:
        return name in self.files.infos

    def shape(self, name: str) -> tuple[int, ...]:
        if not self.has(name):
            raise WeightsError(
                f"{self.files.path}: tensor {name} is missing. "
                "Check that the weights are complete and belong to their config or --base."
            )
        return self.files.infos[name].shape

    def take(self, role: str, name: str, *shape: int) -> None:
        if (found := self.shape(name)) != shape:
            raise WeightsError(
                f"{self.files.path}: tensor {name} has shape {found}, where the config implies "
                f"{shape}. Check that the weights belong to their config or --base."
            )
        if (dtype := self.files.infos[name].dtype) not in FLOAT_DTYPES:
            raise WeightsError(
                f"{self.files.path}: tensor {name} has dtype {dtype}. "
                "Use the checkpoint's floating-point weights."
            )
        self.sources[role] = name

    def layer(self, role: str, name: str, *shape: int, bias: bool = True) -> None:
        self.take(f"{role}.weight", _member(name, "weight"), *shape)
        if bias:
            self.take(f"{role}.bias", _member(name, "bias"), shape[0])

    def patch_kernel(self, name: str, architecture: Architecture, bias: bool = True) -> None:
        width, patch = architecture.encoder.width, architecture.patch
        self.layer("patch", name, width, architecture.channels, patch, patch, bias=bias)

    def rows(self, layer: str) -> int:
        return self.shape(_member(layer, "weight"))[0]

    def head(self, name: str, inputs: int) -> int:
        """Claim the classifier if there is one, and return its number of classes."""
        if not self.has(f"{name}.weight") and not self.has(f"{name}.bias"):
            return 0
        self.layer("head", name, self.rows(name), inputs)
        return self.rows(name)

    def logit_scalars(self, has_bias: bool) -> None:
        """What turns the cosine between a picture and a text into a logit."""
        for scalar in ("logit_scale", "logit_bias")[: 1 + has_bias]:
            self.take(f"text.{scalar}", scalar, *(1,) * len(self.shape(scalar)))

    def pool_tail(self, out: str, norm: str, mlp: str, width: int) -> None:
        """The layers of an attention pool that follow its attention."""
        hidden = self.rows(f"{mlp}.fc1")
        self.layer("pool.out", out, width, width)
        self.layer("pool.norm2", norm, width)
        self.layer("pool.up", f"{mlp}.fc1", hidden, width)
        self.layer("pool.down", f"{mlp}.fc2", width, hidden)

    def blocks(
        self, role: str, start: str, names: Names, encoder: Encoder, unbiased: Collection[str] = ()
    ) -> None:
        """`unbiased` are the parts that have no bias."""
        for index in range(encoder.depth):
            self._block(f"{role}.{index}", f"{start}.{index}", names, encoder, unbiased)

    def _block(
        self, role: str, start: str, names: Names, encoder: Encoder, unbiased: Collection[str]
    ) -> None:
        def find(part: str) -> str:
            options = [f"{start}.{name}" for name in names[part]]
            return next((name for name in options if self.has(f"{name}.weight")), options[0])

        def layer(part: str, *shape: int) -> None:
            self.layer(f"{role}.{part}", find(part), *shape, bias=part not in unbiased)

        width = encoder.width
        layer("norm1", width)
        layer("norm2", width)
        if "qkv" in names:
            inner = self.rows(find("qkv")) // 3
            layer("qkv", 3 * inner, width)
        else:
            inner = self.rows(find("query"))
            for part in ("query", "key", "value"):
                layer(part, inner, width)
        if inner % encoder.num_heads:
            raise WeightsError(
                f"{self.files.path}: {encoder.num_heads} heads do not divide the attention width "
                f"{inner}. Correct its config."
            )
        layer("out", width, inner)
        hidden = self.shape(f"{find('down')}.weight")[-1]
        if encoder.activation != Activation.SWIGLU:
            layer("up", hidden, width)
        elif "gate" in names and self.has(f"{find('gate')}.weight"):
            layer("gate", hidden, width)
            layer("up", hidden, width)
        else:
            layer("up", 2 * hidden, width)
        layer("down", width, hidden)
        if encoder.norms_attended:
            layer("attended_norm", inner)
        if encoder.norms_hidden:
            layer("hidden_norm", hidden)
        for vector in VECTORS:
            if vector in names:
                self.take(f"{role}.{vector}", f"{start}.{names[vector][0]}", width)

    def finish(self, ignored: tuple[str, ...] = ()) -> None:
        left_over = [
            name
            for name in sorted(self.files.infos.keys() - self.sources.values() - self.files.spare)
            if not any(fnmatchcase(name, pattern) for pattern in ignored)
        ]
        if left_over:
            more = f" and {len(left_over) - 3} more" if len(left_over) > 3 else ""
            raise WeightsError(
                f"{self.files.path}: has tensors that this architecture does not use: "
                f"{', '.join(left_over[:3])}{more}. Ignoring them could change the answers. "
                "Check that the weights belong to their config or --base; docs/checkpoints.md "
                "lists what loads."
            )

    def parameters(self) -> int:
        return sum(math.prod(self.shape(name)) for name in self.sources.values())

    def read(self, text: bool = False) -> Tensors:
        """The image tower's tensors, or the text tower's, by role and in float32."""
        roles = {r: name for r, name in self.sources.items() if r.startswith("text.") == text}
        tensors = self.files.read(roles.values())
        return {role.removeprefix("text."): tensors[name].float() for role, name in roles.items()}
