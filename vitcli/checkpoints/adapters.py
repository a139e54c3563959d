"""PEFT's LoRA adapters, as changes of their base's tensors."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vitcli.checkpoints.configs import Config
from vitcli.checkpoints.overlay import Change, Overlay
from vitcli.checkpoints.tensor_files import read_json
from vitcli.errors import WeightsError
from vitcli.storage.pinning import PinnedFile

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
# Applied here, shown by the tensors, or used only in training. Any other that is set is refused.
KNOWN_OPTIONS = re.compile(
    r"peft_(type|version)|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode"
    r"|r|lora_(alpha|bias|dropout)|use_rslora|(rank|alpha|layers)_pattern|init_lora_weights|bias"
    r"|(target|exclude)_modules|modules_to_save|layers_to_transform|fan_in_fan_out|megatron_core"
    r"|qalora_group_size|(eva|runtime)_config|ensure_weight_tying"
)
# The others, such as PiSSA, change the base before training, and that change is not saved.
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
MERGE = "Merge it with PEFT's merge_and_unload(), and save that model in a folder of its own."


@dataclass(frozen=True)
class Adapter:
    file: PinnedFile
    config: Config

    @classmethod
    def beside(cls, weights: Path) -> "Adapter":
        config = read_json(path := weights.with_name(ADAPTER_CONFIG))
        refuse_other_adapters(path, config)
        return cls(PinnedFile(path), config)

    @property
    def named_base(self) -> str | None:
        name, revision = self.config.get("base_model_name_or_path"), self.config.get("revision")
        return f"{name}@{revision}" if name and revision and not Path(name).exists() else name

    def lay_over(self, overlay: Overlay) -> None:
        own = overlay.own
        overlay.pinned.append(self.file)
        names = {key: key.removeprefix("base_model.model.") for key in own.infos}
        for key, name in names.items():
            if ".lora_" not in name:  # modules_to_save, and biases that were trained
                overlay.put(name.replace(".base_layer.", "."), key)
        for key, name in names.items():
            module, is_lora, part = name.rpartition(".lora_")
            if not is_lora:
                continue
            down, up = (f"{key.removesuffix(part)}{side}.weight" for side in "AB")
            if part not in ("A.weight", "B.weight", "B.bias") or not {down, up} <= own.infos.keys():
                raise WeightsError(f"{own.path}: tensor {key} is not a plain LoRA factor. {MERGE}")
            ranks = own.infos[down].shape[0], own.infos[up].shape[1]
            scale = self._scale(module, ranks)
            if part == "B.weight":
                overlay.add(f"{module}.weight", Change(up, down, scale))
            elif part == "B.bias":
                overlay.add(f"{module}.bias", Change(key, scale=scale))

    def _scale(self, module: str, stored_ranks: tuple[int, int]) -> float:
        rank = self._for_module(module, "rank_pattern", self.config["r"])
        alpha = float(self._for_module(module, "alpha_pattern", self.config["lora_alpha"]))
        if stored_ranks != (rank, rank):
            raise WeightsError(
                f"{self.file.path}: gives {module} rank {rank}, but its tensors have rank "
                f"{stored_ranks[0]}. Restore the config that was saved with them."
            )
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else float(rank))

    def _for_module(self, module: str, option: str, default: Any) -> Any:
        """The first pattern that matches the end of the module's name counts."""
        patterns = (self.config.get(option) or {}).items()
        return next((v for k, v in patterns if re.search(rf"(^|\.)({k})$", module)), default)


def refuse_other_adapters(path: Path, config: Config) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise WeightsError(f"{path}: peft_type {kind} is not supported; LORA is. {MERGE}")
    if (start := config.get("init_lora_weights")) not in PLAIN_STARTS:
        raise WeightsError(f"{path}: init_lora_weights {start!r} is not supported. {MERGE}")
    for option, value in config.items():
        if value and not KNOWN_OPTIONS.fullmatch(option):
            raise WeightsError(f"{path}: {option} is not supported. {MERGE}")
