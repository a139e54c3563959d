"""An opened checkpoint: its spec now, its tensors when they are needed."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from vitcli.spec import LATER_FIELDS, ModelSpec, Overrides, Size
from vitcli.storage.cache import key_of
from vitcli.storage.pinning import PinnedFile
from vitcli.vectors import Tensors

COMPANIONS = (
    "config.json",
    "adapter_config.json",
    "open_clip_config.json",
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
    """The image model: the five tensors of `vit_classify`, or under `model.weights`' names."""
    text: TextSource | None = None
    parameters: int = 0
    origins: dict[str, str] = field(default_factory=dict)
    """Where each setting came from."""
    overrides: Overrides = field(default_factory=Overrides)
    why_headless: str = "has no classifier head"
    base: str | None = None
    """The model that completes this one, by a name that holds in any working folder."""
    taken: dict[str, str] = field(default_factory=dict)
    """In words, which tensors were taken where there was a choice."""
    choices: tuple[str, ...] = ()
    """What else changes the answers. Most models have none, which keeps their fingerprints."""
    stored_grid: Size = (0, 0)
    """The patches that a published model has positions for, which may be more than it is given."""

    @property
    def public_name(self) -> str:
        """For a file that may be shared: a hub name, or a local name without its folders."""
        path = Path(self.name)
        return os.fsencode(path.name).decode(errors="replace") if path.exists() else self.name

    @property
    def files_and_configs(self) -> list[Path]:
        """What no output may replace."""
        paths = [file.path for file in self.files]
        beside = (folder.glob(name) for folder in {p.parent for p in paths} for name in COMPANIONS)
        return [*paths, *chain.from_iterable(beside)]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for checkpoints with the same bytes and settings, wherever they lie."""
        spec = self.spec
        settings = spec.architecture, spec.preprocessing, spec.stages
        return key_of([file.digest for file in self.files], settings, *self.choices)

    def describe(self) -> dict[str, Any]:
        """What `inspect` shows."""
        spec = self.spec
        architecture = asdict(spec.architecture)
        architecture = architecture.pop("encoder") | architecture
        del architecture["causal"]
        architecture = {k: v for k, v in architecture.items() if v or k not in LATER_FIELDS}
        return {
            "model": {
                "weights": self.name,
                **({"base": self.base} if self.base else {}),
                **self.taken,
                "family": spec.family,
                "parameters": self.parameters,
                "megabytes": round(sum(file.path.stat().st_size for file in self.files) / 1e6, 2),
                "computes_in": "int8 and float32" if spec.stages else spec.precision,
            },
            "architecture": architecture | {"patches": spec.num_patches},
            "preprocessing": asdict(spec.preprocessing),
            "outputs": {
                "embedding_width": spec.embedding_width,
                "num_classes": spec.num_classes,
                "scoring": spec.scoring if spec.num_classes else spec.text and spec.text.scoring,
                "classes_in_words": spec.text is not None,
                "labels": spec.labels,
            },
            **spec.history,
            "origins": self.origins,
        }
