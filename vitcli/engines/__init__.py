"""From a checkpoint and pictures to outputs: the pipeline, and the engines that it feeds."""

from vitcli.engines.choosing import open_engine
from vitcli.engines.engine import Engine, EngineOptions, Outputs
from vitcli.engines.loaded import LoadedModel

__all__ = ["Engine", "EngineOptions", "LoadedModel", "Outputs", "open_engine"]
