"""An opened checkpoint: its spec now, its tensors when they are needed."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from vitcli.checkpoints.settings import for_digest
from vitcli.spec import ModelSpec, Overrides
from vitcli.storage.cache import key_of
from vitcli.storage.pinning import PinnedFile

if TYPE_CHECKING:
    from vitcli.model.weights import Tensors

COMPANIONS = (
    "config.json",
    "*processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "*.index.json",
)


@dataclass(frozen=True)
class TextSource:
    read_tensors: Callable[[], Tensors]
    read_tokenizer: Callable[[], str]
    """The JSON of a `tokenizers.Tokenizer`."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    spec: ModelSpec
    files: tuple[PinnedFile, ...]
    """Every file that the answers depend on."""
    read_tensors: Callable[[], Tensors]
    """The image model under the names of `model.weights`."""
    read_five_tensors: Callable[[], Tensors] | None = None
    """The arguments of `vit_classify`, for a five-tensor file."""
    text: TextSource | None = None
    parameters: int = 0
    origins: dict[str, str] = field(default_factory=dict)
    """Where each setting came from."""
    overrides: Overrides = field(default_factory=Overrides)
    why_headless: str = "has no classifier head"

    @property
    def public_name(self) -> str:
        """For a file that may be shared: a hub name, or a local name without its folders."""
        return (
            os.fsencode(Path(self.name).name).decode(errors="replace")
            if Path(self.name).exists()
            else self.name
        )

    @property
    def files_and_configs(self) -> list[Path]:
        """What no output may replace."""
        paths = [file.path for file in self.files]
        beside = (path.parent.glob(pattern) for path in paths[:1] for pattern in COMPANIONS)
        return [*paths, *chain.from_iterable(beside)]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for checkpoints with the same bytes and settings, wherever they lie."""
        spec = for_digest(self.spec)
        settings = spec.architecture, spec.preprocessing, spec.stages
        return key_of([file.digest for file in self.files], settings)
