"""From a classifier and labelled pictures to an evaluation."""

import os
from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from vitcli.classes.matching import ClassMatcher
from vitcli.classes.novelty import TrainedOn
from vitcli.classes.scores import Classes
from vitcli.classifier import Classifier
from vitcli.errors import UsageError
from vitcli.evaluate.curves import MIN_SCORES, PRECISIONS, Curve, average_precision
from vitcli.evaluate.evaluation import ClassScore, Evaluation, Failure, Mistake, Totals
from vitcli.images.exclusion import Globs
from vitcli.images.label_columns import Columns
from vitcli.images.labelled import NO_LABEL, read_dataset, refuse_twins
from vitcli.progress import SILENT, Progress
from vitcli.spec import Scoring
from vitcli.vectors import Array

__all__ = ["Evaluation", "evaluate"]


@dataclass(slots=True)
class Answer:
    path: str
    truths: set[int]
    top: list[int]
    chosen: dict[int, float]
    """With their scores."""
    logits: Array | None
    """Kept only with several labels, whose average precision ranks all pictures."""
    was_taught: bool


def evaluate(
    classifier: Classifier,
    data: str | os.PathLike[str],
    *,
    skip_unknown: bool = False,
    exclude: Globs = (),
    columns: Columns | None = None,
    multi_label: bool | None = None,
    progress: Progress = SILENT,
) -> Evaluation:
    """Classes are matched by name. One that the model lacks is an error, unless skipped."""
    classifier.require_head()
    classes, names, model = classifier.classes, classifier.labels, classifier.model
    if multi_label is None and classes.thresholds:
        multi_label = True
    if multi_label and (classes.scoring != Scoring.SIGMOID or classes.is_binary):
        raise UsageError(
            f"{model.checkpoint.name}: gives one class to a picture. Drop --multi-label, train "
            "with it, or pass --scoring sigmoid if its logits are meant that way."
        )
    thresholds = (classes.thresholds or (0.5,) * len(names)) if multi_label else ()
    classes, matcher = replace(classes, thresholds=thresholds), ClassMatcher(names)
    dataset = read_dataset(
        data, exclude, columns, multi_label, lambda cell: matcher.find(cell) is not None
    )
    labels = [label for label in dataset.labels if label != NO_LABEL]
    indices = {label: matcher.find(label) for label in dict.fromkeys(labels)}
    skipped = Counter(label for label in labels if indices[label] is None)
    if skipped and (not skip_unknown or len(skipped) == len(indices)):
        raise UsageError(
            f"{dataset.name}: the model has no class named {_some(list(skipped))}. Its classes are "
            f"{_some(names)}. Rename them, pass --labels, or leave them out with --skip-unknown."
        )
    examples = [
        (source, truths)
        for source, own in dataset.pictures()
        if (truths := {at for label in own if (at := indices[label]) is not None}) or multi_label
    ]
    if multi_label is None:
        refuse_twins(dataset.name, examples)
    if model.spec.trained_on or multi_label:
        classifier = _identifying(classifier)
    results = classifier.classify(source for source, _ in examples)
    found: dict[object, Answer] = {}
    failures, taught = [], TrainedOn(model.spec.trained_on)
    for result, (_, truths) in zip(
        progress.track(results, "Pictures", len(examples)), examples, strict=True
    ):
        if result.logits is None:
            failures.append(Failure(result.path, str(result.error)))
            continue
        digest, logits = result.source.identity.digest, result.logits
        top = [prediction.index for prediction in result.top(5)]
        chosen = {prediction.index: prediction.score for prediction in classes.chosen(logits)}
        kept = logits.copy() if multi_label else None
        answer = Answer(result.path, truths, top, chosen, kept, digest in taught)
        # One file in several class folders is one picture with several labels.
        found.setdefault((multi_label and digest) or len(found), answer).truths |= truths
    if not (answers := list(found.values())):
        raise UsageError(
            f"{dataset.name}: no picture could be read. {failures[0].path}: {failures[0].error}"
        )

    unseen = [answer for answer in answers if not answer.was_taught]
    curve, (scores, confusion) = _curve(unseen or answers), _by_class(answers, names)
    mistakes = [_mistake(a, classes) for a in answers if a.truths != a.chosen.keys()]
    return Evaluation(
        **vars(_totals(answers)),
        model=model.checkpoint.name,
        data=dataset.name,
        failed=len(failures),
        multi_label=bool(multi_label),
        trained_on=len(answers) - len(unseen) if model.spec.trained_on else None,
        unseen=_totals(unseen) if 0 < len(unseen) < len(answers) else None,
        thresholds=[] if classes.scoring == Scoring.RAW else list(map(curve.at, MIN_SCORES)),
        min_scores=list(map(curve.advice, PRECISIONS)),
        classes=scores,
        confusion=confusion,
        mistakes=sorted(mistakes, key=lambda mistake: -mistake.score),
        failures=failures,
        skipped_classes=dict(skipped),
        passed_over=dict(dataset.passed_over),
    )


def _identifying(classifier: Classifier) -> Classifier:
    if classifier.model.loader.identifies:
        return classifier
    twin = copy(classifier)
    twin.model = replace(twin.model, loader=replace(twin.model.loader, identifies=True))
    return twin


def _totals(answers: list[Answer]) -> Totals:
    labelled = [answer for answer in answers if answer.truths]
    top1, top5 = (
        sum(not a.truths.isdisjoint(a.top[:k]) for a in labelled) / max(len(labelled), 1)
        for k in (1, 5)
    )
    known = list(_average_precisions(answers).values())
    return Totals(len(answers), top1, top5, sum(known) / len(known) if known else None)


def _average_precisions(answers: list[Answer]) -> dict[int, float]:
    """Of each label that occurs."""
    if not (rows := [answer.logits for answer in answers if answer.logits is not None]):
        return {}
    logits = np.stack(rows)
    truths = np.zeros(logits.shape, bool)
    for row, answer in zip(truths, answers, strict=True):
        row[list(answer.truths)] = True
    occurring = np.flatnonzero(truths.any(0)).tolist()
    return {at: average_precision(logits[:, at], truths[:, at]) for at in occurring}


def _by_class(
    answers: list[Answer], names: Sequence[str]
) -> tuple[list[ClassScore], list[list[int]]]:
    pairs, true, given = Counter[tuple[int, int]](), Counter[int](), Counter[int]()
    for answer in answers:
        truths, chosen = answer.truths, set(answer.chosen)
        true.update(truths)
        given.update(chosen)
        pairs.update((index, index) for index in truths & chosen)
        pairs.update(product(truths - chosen, chosen - truths))
    shown, averages = sorted(true | given), _average_precisions(answers)

    def score(at: int) -> ClassScore:
        right = pairs[at, at]
        precision, recall = right / max(given[at], 1), right / max(true[at], 1)
        f1 = 2 * right / (true[at] + given[at])
        return ClassScore(at, names[at], true[at], precision, recall, f1, averages.get(at))

    return list(map(score, shown)), [[pairs[truth, guess] for guess in shown] for truth in shown]


def _curve(answers: list[Answer]) -> Curve:
    return Curve(
        np.array([score for answer in answers for score in answer.chosen.values()]),
        np.array([at in answer.truths for answer in answers for at in answer.chosen], bool),
        np.array([max(answer.chosen.values(), default=-np.inf) for answer in answers]),
    )


def _mistake(answer: Answer, classes: Classes) -> Mistake:
    wrong = [score for index, score in answer.chosen.items() if index not in answer.truths]
    if answer.logits is not None:
        missed = list(answer.truths - answer.chosen.keys())
        wrong += (1 - classes.scores(answer.logits)[missed]).tolist()
    label, predicted = (
        ";".join(classes.names[index] for index in sorted(side)) or "nothing"
        for side in (answer.truths, answer.chosen)
    )
    return Mistake(answer.path, label, predicted, max(wrong))


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return ", ".join(map(repr, names[:10])) + more
