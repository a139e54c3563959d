"""The config file that describes a checkpoint's tensors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vitcli.checkpoints.tensor_files import read_json
from vitcli.spec import Scoring

Config = dict[str, Any]

OPEN_CLIP_CONFIG = "open_clip_config.json"
# The key by which each library's config is known. transformers' wrapper of timm has the first two.
LIBRARIES = {"architecture": "timm", "model_type": "transformers", "model_cfg": "open_clip"}
PROBLEMS = {"multi_label_classification": Scoring.SIGMOID, "regression": Scoring.RAW}


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    values: Config
    folders: tuple[Path, ...]
    """Where the processor and the tokenizer are looked for, in order."""
    is_borrowed: bool = False
    """It is the base's, and the tensors may have been trained at another size."""
    describes_head: bool = True
    """False where the head is new, so that the labels and the scoring are another head's."""

    @property
    def library(self) -> str:
        return next((name for key, name in LIBRARIES.items() if key in self.values), "")

    def folder_with(self, pattern: str) -> Path:
        return next((f for f in self.folders if any(f.glob(pattern))), self.folders[0])

    def scoring(self, num_classes: int) -> Scoring:
        problem = self.values.get("problem_type") if self.describes_head else None
        return PROBLEMS.get(str(problem), Scoring.SIGMOID if num_classes == 1 else Scoring.SOFTMAX)


def config_in(folder: Path, for_open_clip: bool = False) -> ConfigFile | None:
    """A folder may hold one model in two libraries' forms, or a config of something else."""
    for name in ("config.json", OPEN_CLIP_CONFIG)[:: -1 if for_open_clip else 1]:
        if (path := folder / name).exists():
            config = ConfigFile(path, read_json(path), (folder,))
            if config.library:
                return config
    return None


def config_beside(weights: Path) -> ConfigFile | None:
    return config_in(weights.parent, weights.name.startswith("open_clip"))
