"""From a classifier and labelled pictures to an evaluation."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from vitcli.classes.matching import ClassMatcher
from vitcli.classifier import Classifier
from vitcli.errors import UsageError
from vitcli.images.exclusion import Globs
from vitcli.images.labelled import read_dataset
from vitcli.progress import SILENT, Progress


@dataclass(frozen=True)
class ClassScore:
    index: int
    label: str
    support: int
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Mistake:
    path: str
    label: str
    predicted: str
    score: float


@dataclass(frozen=True)
class Failure:
    path: str
    error: str


@dataclass(frozen=True)
class Evaluation:
    model: str
    data: str
    evaluated: int
    failed: int
    top1: float
    top5: float
    classes: list[ClassScore]
    """Those that occur in the data or were predicted, by index."""
    confusion: list[list[int]]
    """A row for each true class and a column for each predicted one, as in `classes`."""
    mistakes: list[Mistake]
    """Most confident first."""
    failures: list[Failure]
    skipped_classes: dict[str, int]
    passed_over: dict[str, int]

    def summary(self) -> str:
        text = f"Top-1 {self.top1:.2%}, top-5 {self.top5:.2%} on {self.evaluated} pictures. "
        text += f"{self.failed} failed and are not counted."
        if self.skipped_classes:
            skipped = ", ".join(f"{name} ({count})" for name, count in self.skipped_classes.items())
            text += f" Left out as unknown to the model: {skipped}."
        return text

    def confusions(self) -> list[tuple[int, str, str]]:
        """Count, true label and predicted label of each kind of mistake, commonest first."""
        cells = [
            (count, self.classes[row].label, self.classes[column].label)
            for row, counts in enumerate(self.confusion)
            for column, count in enumerate(counts)
            if count and row != column
        ]
        return sorted(cells, key=lambda cell: -cell[0])


def evaluate(
    classifier: Classifier,
    data: str | os.PathLike[str],
    *,
    skip_unknown: bool = False,
    exclude: Globs = (),
    progress: Progress = SILENT,
) -> Evaluation:
    """Classes are matched by name. One that the model lacks is an error, unless skipped."""
    classifier.require_head()
    dataset, names = read_dataset(data, exclude), classifier.labels
    matcher = ClassMatcher(names)
    indices = {label: matcher.find(label) for label in dict.fromkeys(dataset.labels)}
    skipped = Counter(label for label in dataset.labels if indices[label] is None)
    if skipped and (not skip_unknown or len(skipped) == len(indices)):
        raise UsageError(
            f"{dataset.name}: the model has no class named {_some(list(skipped))}. Its classes are "
            f"{_some(names)}. Rename them, pass --labels, or leave them out with --skip-unknown."
        )
    examples = [
        (source, truth)
        for source, label in zip(dataset.sources, dataset.labels, strict=True)
        if (truth := indices[label]) is not None
    ]
    results = classifier.classify(source for source, _ in examples)
    pairs: Counter[tuple[int, int]] = Counter()
    mistakes, failures, in_top_five = [], [], 0
    for result, (_, truth) in zip(
        progress.track(results, "Pictures", len(examples)), examples, strict=True
    ):
        if result.error is not None:
            failures.append(Failure(result.path, result.error))
            continue
        best, *_ = top = result.top(5)
        pairs[truth, best.index] += 1
        in_top_five += any(prediction.index == truth for prediction in top)
        if best.index != truth:
            mistakes.append(Mistake(result.path, names[truth], best.label, best.score))
    if not pairs:
        raise UsageError(
            f"{dataset.name}: no picture could be read. {failures[0].path}: {failures[0].error}"
        )

    shown = sorted({index for pair in pairs for index in pair})
    true, predicted = Counter[int](), Counter[int]()
    for (truth, guess), count in pairs.items():
        true[truth] += count
        predicted[guess] += count
    return Evaluation(
        model=classifier.model.checkpoint.name,
        data=dataset.name,
        evaluated=pairs.total(),
        failed=len(failures),
        top1=(pairs.total() - len(mistakes)) / pairs.total(),
        top5=in_top_five / pairs.total(),
        classes=[_score(i, names[i], pairs[i, i], true[i], predicted[i]) for i in shown],
        confusion=[[pairs[truth, guess] for guess in shown] for truth in shown],
        mistakes=sorted(mistakes, key=lambda mistake: -mistake.score),
        failures=failures,
        skipped_classes=dict(skipped),
        passed_over=dict(dataset.passed_over),
    )


def _score(index: int, label: str, right: int, true: int, predicted: int) -> ClassScore:
    precision, recall = right / max(predicted, 1), right / max(true, 1)
    return ClassScore(index, label, true, precision, recall, 2 * right / (true + predicted))


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return ", ".join(map(repr, names[:10])) + more
