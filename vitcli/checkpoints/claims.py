"""Strict loading: each tensor that a model needs is there, and each one there is used."""

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase

from vitcli.checkpoints.tensor_files import FLOAT_DTYPES, TensorFiles
from vitcli.errors import WeightsError
from vitcli.spec import Activation, Encoder
from vitcli.vectors import Tensors

Names = Mapping[str, tuple[str, ...]]
"""For each part of a block, the names that it may have in a family's files."""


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
                "Check that the weights are complete and belong to their config.json."
            )
        return self.files.infos[name].shape

    def take(self, role: str, name: str, *shape: int) -> None:
        if (found := self.shape(name)) != shape:
            raise WeightsError(
                f"{self.files.path}: tensor {name} has shape {found}, where the config implies "
                f"{shape}. Check that the weights belong to their config.json."
            )
        if (dtype := self.files.infos[name].dtype) not in FLOAT_DTYPES:
            raise WeightsError(
                f"{self.files.path}: tensor {name} has dtype {dtype}. "
                "Use the checkpoint's floating-point weights."
            )
        self.sources[role] = name

    def layer(self, role: str, name: str, *shape: int, bias: bool = True) -> None:
        self.take(f"{role}.weight", f"{name}.weight", *shape)
        if bias:
            self.take(f"{role}.bias", f"{name}.bias", shape[0])

    def rows(self, layer: str) -> int:
        return self.shape(f"{layer}.weight")[0]

    def head(self, name: str, inputs: int) -> int:
        """Claim the classifier if there is one, and return its number of classes."""
        if not self.has(f"{name}.weight") and not self.has(f"{name}.bias"):
            return 0
        self.layer("head", name, self.rows(name), inputs)
        return self.rows(name)

    def pool_tail(self, out: str, norm: str, mlp: str, width: int) -> None:
        """The layers of an attention pool that follow its attention."""
        hidden = self.rows(f"{mlp}.fc1")
        self.layer("pool.out", out, width, width)
        self.layer("pool.norm2", norm, width)
        self.layer("pool.up", f"{mlp}.fc1", hidden, width)
        self.layer("pool.down", f"{mlp}.fc2", width, hidden)

    def blocks(
        self, role: str, start: str, names: Names, encoder: Encoder, qkv_bias: bool = True
    ) -> None:
        for index in range(encoder.depth):
            self._block(f"{role}.{index}", f"{start}.{index}", names, encoder, qkv_bias)

    def _block(self, role: str, start: str, names: Names, encoder: Encoder, qkv_bias: bool) -> None:
        def find(part: str) -> str:
            options = [f"{start}.{name}" for name in names[part]]
            return next((name for name in options if self.has(f"{name}.weight")), options[0])

        width = encoder.width
        for norm in ("norm1", "norm2"):
            self.layer(f"{role}.{norm}", find(norm), width)
        if "qkv" in names:
            inner = self.rows(find("qkv")) // 3
            self.layer(f"{role}.qkv", find("qkv"), 3 * inner, width, bias=qkv_bias)
        else:
            inner = self.rows(find("query"))
            for part in ("query", "key", "value"):
                self.layer(f"{role}.{part}", find(part), inner, width, bias=qkv_bias)
        if inner % encoder.num_heads:
            raise WeightsError(
                f"{self.files.path}: {encoder.num_heads} heads do not divide the attention width "
                f"{inner}. Correct config.json."
            )
        self.layer(f"{role}.out", find("out"), width, inner)
        hidden = self.shape(f"{find('down')}.weight")[-1]
        if encoder.activation != Activation.SWIGLU:
            self.layer(f"{role}.up", find("up"), hidden, width)
        elif "gate" in names and self.has(f"{find('gate')}.weight"):
            self.layer(f"{role}.gate", find("gate"), hidden, width)
            self.layer(f"{role}.up", find("up"), hidden, width)
        else:
            self.layer(f"{role}.up", find("up"), 2 * hidden, width)
        self.layer(f"{role}.down", find("down"), width, hidden)
        for scale in ("scale1", "scale2"):
            if scale in names:
                self.take(f"{role}.{scale}", f"{start}.{names[scale][0]}", width)

    def finish(self, ignored: tuple[str, ...] = ()) -> None:
        left_over = [
            name
            for name in sorted(self.files.infos.keys() - self.sources.values())
            if not any(fnmatchcase(name, pattern) for pattern in ignored)
        ]
        if left_over:
            more = f" and {len(left_over) - 3} more" if len(left_over) > 3 else ""
            raise WeightsError(
                f"{self.files.path}: has tensors that this architecture does not use: "
                f"{', '.join(left_over[:3])}{more}. Ignoring them could change the answers; "
                "docs/checkpoints.md lists what loads."
            )

    def parameters(self) -> int:
        return sum(math.prod(self.shape(name)) for name in self.sources.values())

    def read(self, text: bool = False) -> Tensors:
        """The image tower's tensors, or the text tower's, by role and in float32."""
        roles = {r: name for r, name in self.sources.items() if r.startswith("text.") == text}
        tensors = self.files.read(roles.values())
        return {role.removeprefix("text."): tensors[name].float() for role, name in roles.items()}
