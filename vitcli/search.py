"""Finding the pictures that are most like a text or another picture."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from itertools import count

import numpy as np

from vitcli.classes.words import text_head
from vitcli.classifier import Classifier
from vitcli.engines.pipeline import report_skipped
from vitcli.errors import UsageError
from vitcli.images.discovery import Input
from vitcli.images.exclusion import Globs
from vitcli.images.sources import Source
from vitcli.progress import SILENT, Progress
from vitcli.results import Found
from vitcli.spec import DEFAULT_PROMPT
from vitcli.vectors import Array, dot_rows, unit_length

SCORED_AT_ONCE = 128


def search(
    classifier: Classifier,
    inputs: Input | Iterable[Input],
    *,
    text: str | None = None,
    like: Input | None = None,
    prompts: Sequence[str] | None = None,
    k: int = 10,
    exclude: Globs = (),
    progress: Progress = SILENT,
    on_failure: Callable[[Source, str], object] = report_skipped,
) -> list[Found]:
    """The best `k` by cosine similarity, best first. Equal scores keep the order of the inputs."""
    query = _query(classifier, text, like, prompts or [DEFAULT_PROMPT])
    if k < 1:
        raise UsageError(f"k is {k}. Give 1 or more.")
    best: list[tuple[float, int, Source]] = []
    sources: list[Source] = []
    embeddings: list[Array] = []
    order = count(0, -1)

    def keep_the_best() -> None:
        scores = dot_rows(unit_length(np.array(embeddings)), query).clip(-1, 1).tolist()
        for entry in zip(scores, order, sources, strict=False):
            (heapq.heappush if len(best) < k else heapq.heappushpop)(best, entry)
        sources.clear()
        embeddings.clear()

    for source, row in classifier.rows(inputs, exclude):
        progress.advance()
        if isinstance(row, str):
            on_failure(source, row)
            continue
        sources.append(source)
        embeddings.append(row.embeddings)
        if len(sources) == SCORED_AT_ONCE:
            keep_the_best()
    if sources:
        keep_the_best()
    return [Found(source, score) for score, _, source in sorted(best, reverse=True)]


def _query(
    classifier: Classifier, text: str | None, like: Input | None, prompts: Sequence[str]
) -> Array:
    if (text is None) == (like is None):
        raise UsageError("Give either --text WORDS or --like PICTURE.")
    if like is None:
        checkpoint = classifier.model.checkpoint
        if checkpoint.spec.text is None:
            raise UsageError(
                f"{checkpoint.name}: has no text model. Search with --like PICTURE, or use CLIP "
                "or SigLIP, such as google/siglip-base-patch16-224."
            )
        if not text or text.isspace():
            raise UsageError("--text is empty. Describe the picture that you want.")
        return unit_length(text_head(classifier.model, [text], prompts).weight[0])
    results = classifier.embed(like, normalize=True)
    example, other = next(results, None), next(results, None)
    if example is None or other is not None:
        raise UsageError(f"{like!s}: is not one picture. Give --like a single file.")
    if example.embedding is None:
        raise UsageError(f"{example.path}: {example.error}")
    return example.embedding
