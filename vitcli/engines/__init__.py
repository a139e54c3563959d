"""Engines: anything that maps a batch of pixels to outputs."""

from vitcli.engines.choosing import open_engine
from vitcli.engines.engine import Engine, EngineOptions, Outputs

__all__ = ["Engine", "EngineOptions", "Outputs", "open_engine"]
