"""The Python API: load a model once, stream results."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vitcli.checkpoints import Weights, open_checkpoint
from vitcli.checkpoints.labels import read_labels
from vitcli.checkpoints.zero_shot import text_head
from vitcli.engines import Engine, EngineOptions, Outputs, open_engine
from vitcli.errors import UsageError, WeightsError
from vitcli.images.discovery import Discovery, Input
from vitcli.images.exclusion import Globs
from vitcli.images.preprocessing import Loader
from vitcli.images.sources import Source
from vitcli.novelty import Novelty
from vitcli.pipeline import Row, run_pipeline
from vitcli.results import Classes, Result
from vitcli.spec import DEFAULT_MAX_PIXELS, DEFAULT_PROMPT, Precision
from vitcli.storage import cache
from vitcli.vectors import unit_length

Names = Sequence[str] | os.PathLike[str]
Runner = Callable[["Classifier", Iterable[Source], bool], Iterator[Row]]
"""Takes the pipeline's place: (classifier, sources, whether embeddings are needed) to rows."""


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
        runner: Runner | None = None,
        **overrides: object,
    ) -> None:
        self.checkpoint = open_checkpoint(weights, **overrides)
        self.spec = spec = self.checkpoint.spec
        if dtype is not None and dtype not in tuple(Precision):
            raise UsageError(f"dtype {dtype!r} is unknown. Use one of {', '.join(Precision)}.")
        precision = Precision(dtype or spec.precision)
        self.options = EngineOptions(device, precision, batch_size, threads, compile, low_latency)
        is_lossy = bool(spec.stages) or precision in (Precision.BFLOAT16, Precision.FLOAT16)
        self.loader = Loader(spec, max_pixels, is_lossy if fast_decode is None else fast_decode)
        self._runner = runner
        self._engines: dict[bool, Engine] = {}

        self.text_head, self._prompts = None, _as_tuple(prompts or DEFAULT_PROMPT)
        self.classes = Classes(spec.class_names, spec.scoring)
        if classes:
            names = _read_names(classes)
            self.text_head = text_head(self.checkpoint, names, self._prompts)
            self.classes = Classes(names, spec.text.scoring if spec.text else spec.scoring)
        elif prompts:
            raise UsageError("--prompt needs classes. Add --class or --classes.")
        self._class_texts = self.classes.names if classes else ()
        if labels is not None:
            self.require_head()
            names = _read_names(labels)
            if len(names) != len(self.labels):
                where = labels if isinstance(labels, str | os.PathLike) else "labels"
                raise UsageError(
                    f"{where}: has {len(names)} names, but the model has {len(self.labels)} "
                    "classes. Give one name for each, in order."
                )
            self.classes = replace(self.classes, names=names)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.classes.names

    @property
    def output_dtype(self) -> str:
        return "float64" if self.options.precision == Precision.FLOAT64 else "float32"

    @property
    def fingerprint(self) -> str:
        """Differs between classifiers whose answers differ by more than rounding."""
        settings = self.options.precision, self.loader.fast_decode, self._prompts, self._class_texts
        return cache.key_of(self.checkpoint.fingerprint, settings)

    def classify(
        self, inputs: Input | Iterable[Input], *, reject_unknown: bool = False, exclude: Globs = ()
    ) -> Iterator[Result]:
        """One result for each picture, in input order. Inputs are read a few batches ahead."""
        self.require_head()
        region = self.spec.known if reject_unknown else None
        if reject_unknown and region is None:
            raise UsageError(
                f"{self.checkpoint.name}: does not describe its training data. "
                "--reject-unknown needs a model from `vitcli train`."
            )
        novelty = Novelty(region) if region else None

        def finish(source: Source, row: Outputs) -> Result:
            logits = self.text_head.logits(row.embeddings) if self.text_head else row.logits
            unknown = novelty.is_unknown(row.embeddings) if novelty else None
            return Result(source, logits, unknown=unknown, classes=self.classes)

        return self._results(inputs, exclude, finish, embeddings=reject_unknown)

    def embed(
        self, inputs: Input | Iterable[Input], *, normalize: bool = False, exclude: Globs = ()
    ) -> Iterator[Result]:
        """As `classify`, with the embedding that the checkpoint's head reads."""

        def finish(source: Source, row: Outputs) -> Result:
            return Result(
                source, embedding=unit_length(row.embeddings) if normalize else row.embeddings
            )

        return self._results(inputs, exclude, finish, embeddings=True)

    def require_head(self) -> None:
        if not self.labels:
            words = "name classes in words with --class, " if self.spec.text else ""
            raise WeightsError(
                f"{self.checkpoint.name}: {self.checkpoint.why_headless}. You can {words}get its "
                "embeddings with `vitcli embed`, or give it a head with `vitcli train`."
            )

    def engine(self, embeddings: bool = False) -> Engine:
        """The engine, opened on first use. Only a five-tensor file has a second for embeddings."""
        embeddings = embeddings or self.checkpoint.read_five_tensors is None
        if embeddings not in self._engines:
            self._engines[embeddings] = open_engine(self.checkpoint, self.options, embeddings)
        return self._engines[embeddings]

    def _results(
        self,
        inputs: Input | Iterable[Input],
        exclude: Globs,
        finish: Callable[[Source, Outputs], Result],
        embeddings: bool,
    ) -> Iterator[Result]:
        sources = Discovery(exclude=exclude).sources(inputs)
        if self._runner:
            rows = self._runner(self, sources, embeddings)
        else:
            rows = run_pipeline(sources, self.loader, self.engine(embeddings))

        def results() -> Iterator[Result]:
            for source, row in rows:
                if source.image is not None:  # a kept result must not keep the picture
                    source = Source(source.path)
                yield Result(source, error=row) if isinstance(row, str) else finish(source, row)

        return results()


def _as_tuple(texts: str | Sequence[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts)


def _read_names(names: Names) -> tuple[str, ...]:
    listed = read_labels(Path(names)) if isinstance(names, str | os.PathLike) else names
    return tuple(name.encode(errors="backslashreplace").decode() for name in listed)
