"""The one loaded model that the Python API and every job share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from vitcli.checkpoints import Checkpoint
from vitcli.engines.checked import CheckedRun
from vitcli.engines.checks import Checks
from vitcli.engines.choosing import open_engine
from vitcli.engines.engine import Engine, EngineOptions
from vitcli.engines.pipeline import Row, run_pipeline
from vitcli.images.preprocessing import Loader
from vitcli.images.sources import Source
from vitcli.spec import DEFAULT_PROMPT, ModelSpec
from vitcli.storage.cache import key_of


@dataclass(frozen=True)
class LoadedModel:
    checkpoint: Checkpoint
    loader: Loader
    options: EngineOptions
    index: Path | None = None
    """Where the user keeps its outputs. `rows` itself always runs the model."""

    @property
    def spec(self) -> ModelSpec:
        return self.checkpoint.spec

    @cached_property
    def engine(self) -> Engine:
        return open_engine(self.checkpoint, self.options)

    def exact(self) -> "LoadedModel":
        """An optimised model without its lossy stages, if it holds its exact weights."""
        if not self.spec.promise:
            return self
        checkpoint = replace(self.checkpoint, spec=replace(self.spec, stages=(), promise=None))
        return replace(self, checkpoint=checkpoint, loader=replace(self.loader, fast_decode=False))

    def rows(self, sources: Iterable[Source], checks: Checks | None = None) -> Iterator[Row]:
        if checks:
            return CheckedRun(self.loader, self.engine, checks).rows(sources)
        return run_pipeline(sources, self.loader, self.engine)

    def fingerprint(
        self, prompts: Iterable[str] = (DEFAULT_PROMPT,), words: Iterable[str] = ()
    ) -> str:
        """Differs between models whose answers differ by more than rounding."""
        if not self.checkpoint.files:  # one that is yet to be trained
            return key_of(self.spec)
        settings = self.options.precision, self.loader.fast_decode, list(prompts), list(words)
        return key_of(self.checkpoint.fingerprint, settings)


Runner = Callable[[LoadedModel, Iterable[Source], Checks | None], Iterator[Row]]
