"""The pages of `classify` and `search`. Their size does not grow with the number of pictures."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vitcli.images.sources import Source
from vitcli.output.pages import thumbnails, write_page
from vitcli.results import Found, Result

MAX_THUMBNAILS = 600
MAX_PER_CLASS = 120
MIN_PER_CLASS = 6
MAX_NEAR_MISSES = 60
MAX_CLASSES_LISTED = 1000
MAX_FAILURES = 100


class Card(NamedTuple):
    score: float
    path: str
    number: int
    """Keeps two cards of one path comparable."""
    label: str
    source: Source


@dataclass
class Pile:
    """Counts its cards, and keeps those at both ends of the scores."""

    count: int = 0
    cards: list[Card] = field(default_factory=list)

    def add(self, card: Card) -> None:
        self.count += 1
        self.cards.append(card)
        if len(self.cards) > 2 * MAX_PER_CLASS:
            lowest, highest = self.ends(MAX_PER_CLASS)
            self.cards = lowest + highest

    def ends(self, total: int) -> tuple[list[Card], list[Card]]:
        """The lowest and the highest, each in rising order. All are lowest if none is left out."""
        cards = sorted(self.cards)
        if self.count <= total:
            return cards, []
        return cards[: total - total // 2], cards[-(total // 2) :]


class Gallery:
    def __init__(self, labels: Sequence[str]) -> None:
        self.labels, self.pictures, self.failed = labels, 0, 0
        self.piles: dict[int, Pile] = defaultdict(Pile)
        self.unsure = Pile()
        self.failures: list[Result] = []
        self.has_matches = False

    def add(self, result: Result) -> Result:
        self.pictures += 1
        if result.verdict is None:
            self.failed += 1
            self.failures += [result][: MAX_FAILURES - len(self.failures)]
            return result
        self.has_matches = result.match is not None
        chosen = result.chosen
        for best in chosen or [result.verdict.closest()]:
            score = best.score if result.match is None else result.match
            pile = self.piles[best.index] if chosen else self.unsure
            pile.add(Card(score, result.path, self.pictures, best.label, result.source))
        return result

    def write(self, path: Path, title: str, max_pixels: int) -> None:
        largest = sorted(self.piles, key=lambda index: (-self.piles[index].count, index))
        near_misses = heapq.nlargest(MAX_NEAR_MISSES, self.unsure.cards)
        room = MAX_THUMBNAILS - len(near_misses)
        shown = largest[: room // MIN_PER_CLASS]
        share = min(MAX_PER_CLASS, room // max(len(shown), 1))
        ends = {index: self.piles[index].ends(share) for index in shown}
        cards = [*near_misses, *(card for low, high in ends.values() for card in low + high)]
        empty = [index for index in range(len(self.labels)) if index not in self.piles]
        write_page(
            Path(__file__).with_name("gallery.html"),
            path,
            title=title,
            gallery=self,
            listed=(largest + empty * (len(self.labels) <= MAX_PER_CLASS))[:MAX_CLASSES_LISTED],
            near_misses=near_misses,
            ends=ends,
            filled=len(largest),
            jpegs=thumbnails((card.source for card in cards), max_pixels),
        )


def write_found(path: Path, title: str, found: list[Found], failed: int, max_pixels: int) -> None:
    shown = found[:MAX_THUMBNAILS]
    write_page(
        Path(__file__).with_name("found.html"),
        path,
        title=title,
        shown=shown,
        count=len(found),
        failed=failed,
        jpegs=thumbnails((result.source for result in shown), max_pixels),
    )
