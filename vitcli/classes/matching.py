"""Finding a model's class by the name that a user gives it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from vitcli.checkpoints.imagenet import imagenet_classes
from vitcli.errors import UsageError

SYNSET = re.compile(r"n\d{8}(?!\d)")


class ClassMatcher:
    """Tries the exact name, then any letter case and spacing, then synonyms and synset ids."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact, self._plain, self._synonym = (defaultdict[str, list[int]](list) for _ in "123")
        for index, name in enumerate(names):
            self._exact[name].append(index)
            self._plain[_plain(name)].append(index)
            for synonym in set(map(_plain, name.split(","))):
                self._synonym[synonym].append(index)

    def find(self, name: str) -> int | None:
        plain = _plain(name)
        found = (
            self._exact[name] or self._plain[plain] or self._synonym[plain] or self._synset(name)
        )
        if len(found) > 1:
            raise UsageError(
                f"class {name!r} could be the model's class {found[0]} or {found[1]}. "
                "Use its synset id, or give the classes distinct names with --labels."
            )
        return found[0] if found else None

    def _synset(self, name: str) -> list[int]:
        synset, imagenet = SYNSET.match(name), imagenet_classes()
        if synset is None or synset[0] not in imagenet:
            return []
        words, place = imagenet[synset[0]], list(imagenet).index(synset[0])
        by_first_word = self._synonym[_plain(words.split(",")[0])]
        # Two ImageNet classes are called "crane"; only their places tell them apart.
        if place in by_first_word:
            return [place]
        return self._exact[synset[0]] or self._plain[_plain(words)]


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())
