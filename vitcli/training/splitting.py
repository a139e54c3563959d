"""Training and validation sets that share no picture, and no near-duplicate of one."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from vitcli.errors import UsageError
from vitcli.training.duplicates import Groups
from vitcli.training.examples import Example, rarest_labels

FOLDS = 5

__all__ = ["Example", "Split", "folds", "hold_out", "split_examples"]


@dataclass(frozen=True)
class Split:
    classes: tuple[str, ...]
    train: list[Example]
    validation: list[Example]
    multi_label: bool = False


def hold_out(examples: list[Example], groups: Groups, fraction: float, seed: int) -> set[str]:
    """The digests of about that share of each class, in whole groups."""
    held: set[str] = set()
    for members in _by_class(examples, seed):
        wanted, taken = min(max(1, round(len(members) * fraction)), len(members) - 1), list[str]()
        candidates = _grouped(members, groups)
        for group in candidates:
            if len(taken) + len(group) <= wanted:
                taken += group
        if not taken and len(candidates) > 1:
            taken = min(candidates, key=len)
        held.update(taken)
    return held


def split_examples(
    name: str,
    examples: list[Example],
    validation: list[Example] | set[str],
    seed: int,
    multi_label: bool = False,
) -> Split:
    """`validation` is a set of its own, or the digests of those examples that are held out."""
    classes = tuple(sorted({label for example in examples for label in example.labels}))
    if len(classes) < 2:
        raise UsageError(
            f"{name}: has readable pictures of {len(classes)} class(es). Give two or more."
        )
    if isinstance(validation, list):
        if unknown := sorted({label for e in validation for label in e.labels} - set(classes)):
            raise UsageError(
                f"--val has class {unknown[0]!r}, which {name} lacks. Add or rename it."
            )
        sides = _shuffled(examples, seed), _shuffled(validation, seed)
    else:
        sides = _sides([e for members in _by_class(examples, seed) for e in members], validation)
    if not sides[1]:
        raise UsageError(f"{name}: leaves no picture to validate on. Add pictures, or pass --val.")
    return Split(classes, *sides, multi_label)


def folds(whole: Split, groups: Groups, seed: int) -> Iterator[Split]:
    """Each training example is held out once, unless its group is all that its class has."""
    held: list[set[str]] = [set() for _ in range(FOLDS)]
    for members in _by_class(whole.train, seed):
        counts, candidates = np.zeros(FOLDS), _grouped(members, groups)
        for group in sorted(candidates, key=len, reverse=True) if len(candidates) > 1 else ():
            emptiest = min(range(FOLDS), key=lambda fold: (counts[fold], len(held[fold])))
            held[emptiest].update(group)
            counts[emptiest] += len(group)
    for digests in filter(None, held):
        train, validation = _sides(whole.train, digests)
        yield replace(whole, train=train, validation=validation)


def _sides(examples: list[Example], held: set[str]) -> tuple[list[Example], list[Example]]:
    return [e for e in examples if e.digest not in held], [e for e in examples if e.digest in held]


def _by_class(examples: list[Example], seed: int) -> list[list[Example]]:
    by_class, shuffled = defaultdict(list), _shuffled(examples, seed)
    for example, label in zip(shuffled, rarest_labels(shuffled), strict=True):
        by_class[label].append(example)
    return [by_class[label] for label in sorted(by_class)]


def _grouped(examples: list[Example], groups: Groups) -> list[list[str]]:
    members = defaultdict(list)
    for example in examples:
        members[groups.get(example.digest, example.digest)].append(example.digest)
    return list(members.values())


def _shuffled(examples: Iterable[Example], seed: int) -> list[Example]:
    return sorted(examples, key=lambda e: hashlib.sha256(f"{seed} {e.digest}".encode()).digest())
