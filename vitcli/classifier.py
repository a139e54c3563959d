"""The Python API: load a model once, stream results."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from vitcli.checkpoints import Weights, open_checkpoint
from vitcli.checkpoints.settings import parse_overrides
from vitcli.classes.background import background_of
from vitcli.classes.criteria import Closeness, criterion_for
from vitcli.classes.decision import Decision
from vitcli.classes.labels import read_labels
from vitcli.classes.novelty import Novelty
from vitcli.classes.scores import Classes
from vitcli.classes.words import text_head
from vitcli.engines import EngineOptions, LoadedModel, Outputs
from vitcli.engines.checks import Checks, Criterion
from vitcli.engines.loaded import Runner
from vitcli.engines.pipeline import Row
from vitcli.errors import UsageError, WeightsError
from vitcli.images.discovery import Discovery, Input
from vitcli.images.exclusion import Globs
from vitcli.images.preprocessing import Loader
from vitcli.images.sources import Source
from vitcli.indexing import IndexedRunner
from vitcli.results import Result
from vitcli.spec import DEFAULT_MAX_PIXELS, DEFAULT_PROMPT, Precision
from vitcli.storage.index import prepare_index
from vitcli.vectors import unit_length

Names = Sequence[str] | os.PathLike[str]
Finish = Callable[[Result, Outputs], None]


class Classifier:
    """A model that is loaded once and classifies or embeds any number of pictures.

    The arguments are the options of `vitcli classify`; docs/python.md has examples.
    """

    def __init__(
        self,
        weights: Weights,
        *,
        labels: Names | None = None,
        classes: Names | None = None,
        prompts: Sequence[str] | None = None,
        device: str = "auto",
        dtype: str | None = None,
        batch_size: int | None = None,
        threads: int | None = None,
        compile: bool = True,
        low_latency: bool = False,
        fast_decode: bool | None = None,
        max_pixels: int = DEFAULT_MAX_PIXELS,
        index: str | os.PathLike[str] | None = None,
        runner: Runner | None = None,
        identify: bool = False,
        **overrides: Any,
    ) -> None:
        checkpoint = open_checkpoint(weights, parse_overrides(**overrides))
        spec = checkpoint.spec
        if dtype is not None and dtype not in tuple(Precision):
            raise UsageError(f"dtype {dtype!r} is unknown. Use one of {', '.join(Precision)}.")
        precision = Precision(dtype or spec.precision)
        options = EngineOptions(device, precision, batch_size, threads, compile, low_latency)
        is_lossy = bool(spec.stages) or precision in (Precision.BFLOAT16, Precision.FLOAT16)
        fast_decode = is_lossy if fast_decode is None else fast_decode
        # An index takes each picture's identity itself.
        loader = Loader(spec, max_pixels, fast_decode, identify and index is None)
        self.model = LoadedModel(
            checkpoint, loader, options, None if index is None else Path(index)
        )
        self._runner = runner or LoadedModel.rows
        self.checks: Checks | None = None
        """Of an optimised model's latest run."""
        if path := self.model.index:
            self.model = self.model.exact()  # a stored answer has to serve any later question
            if not checkpoint.files:
                raise UsageError(
                    f"{checkpoint.name}: is in no file, which an index needs. Save it."
                )
            prepare_index(path)
            self._runner = IndexedRunner(path, self._runner, runner is None)

        self.text_head, self._prompts = None, _as_tuple(prompts or DEFAULT_PROMPT)
        self.classes = Classes.of(spec)
        if classes:
            names = _read_names(classes)
            self.text_head = text_head(self.model, names, self._prompts)
            self.classes = Classes(names, spec.text.scoring if spec.text else spec.scoring)
        elif prompts:
            raise UsageError("--prompt needs classes. Add --class or --classes.")
        self._words = self.classes.names if classes else ()
        if labels is not None:
            self.require_head()
            names = self.classes.named(_read_names(labels)).names
            if len(names) != len(self.labels):
                where = labels if isinstance(labels, str | os.PathLike) else "labels"
                raise UsageError(
                    f"{where}: has {len(names)} names, but the model has {len(self.labels)} "
                    "classes. Give one name for each, in order."
                )
            self.classes = self.classes.named(names)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.classes.names

    @property
    def fingerprint(self) -> str:
        return self.model.fingerprint(self._prompts, self._words)

    def decision(self, reject_unknown: bool = False, min_score: float | None = None) -> Decision:
        """How `classify` judges a row of the model's outputs."""
        self.require_head()
        checkpoint, background, novelty = self.model.checkpoint, None, None
        if self.text_head and (reject_unknown or min_score is not None):
            background = background_of(self.model, self._words, self._prompts)
        elif reject_unknown:
            if checkpoint.spec.known is None:
                raise UsageError(
                    f"{checkpoint.name}: does not describe its training data. "
                    "--reject-unknown needs classes in words, or a model from `vitcli train`."
                )
            novelty = Novelty(checkpoint.spec.known)
        return Decision(self.classes, self.text_head, background, novelty, min_score)

    def classify(
        self,
        inputs: Input | Iterable[Input],
        *,
        reject_unknown: bool = False,
        min_score: float | None = None,
        exclude: Globs = (),
    ) -> Iterator[Result]:
        """One result for each picture, in input order. Inputs are read a few batches ahead."""
        decision = self.decision(reject_unknown, min_score)

        def finish(result: Result, row: Outputs) -> None:
            result.verdict = verdict = decision.verdict(row)
            result.logits, result.unknown = verdict.logits, verdict.unknown
            if verdict.matched is not None:
                result.label, result.match = self.labels[verdict.matched], verdict.match

        promise = self.model.spec.promise
        criterion = criterion_for(promise, decision) if promise else None
        return self._results(self.rows(inputs, exclude, criterion), finish)

    def embed(
        self, inputs: Input | Iterable[Input], *, normalize: bool = False, exclude: Globs = ()
    ) -> Iterator[Result]:
        """As `classify`, with the embedding that the checkpoint's head reads."""

        def finish(result: Result, row: Outputs) -> None:
            result.embedding = unit_length(row.embeddings) if normalize else row.embeddings

        return self._results(self.rows(inputs, exclude), finish)

    def require_head(self) -> None:
        if not self.labels:
            checkpoint = self.model.checkpoint
            words = "name classes in words with --class, " if checkpoint.spec.text else ""
            raise WeightsError(
                f"{checkpoint.name}: {checkpoint.why_headless}. You can {words}get its "
                "embeddings with `vitcli embed`, or give it a head with `vitcli train`."
            )

    def rows(
        self,
        inputs: Input | Iterable[Input],
        exclude: Globs = (),
        criterion: Criterion | None = None,
    ) -> Iterator[Row]:
        """The model's own outputs. An optimised one keeps `criterion`, or else its cosine."""
        if promise := self.model.spec.promise:
            criterion = criterion or Closeness(1 - promise.agreement)
            self.checks = Checks.begin(criterion, self.model.spec.stages)
        rows = self._runner(self.model, Discovery(exclude=exclude).sources(inputs), self.checks)
        return ((source.emptied(), row) for source, row in rows)

    def _results(self, rows: Iterable[Row], finish: Finish) -> Iterator[Result]:
        def result_of(source: Source, row: Outputs | str) -> Result:
            result = Result(source, self.classes, error=row if isinstance(row, str) else None)
            if not isinstance(row, str):
                finish(result, row)
            return result

        return (result_of(*row) for row in rows)


def _as_tuple(texts: str | Sequence[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts)


def _read_names(names: Names) -> tuple[str, ...]:
    listed = read_labels(Path(names)) if isinstance(names, str | os.PathLike) else names
    return tuple(name.encode(errors="backslashreplace").decode() for name in listed)
