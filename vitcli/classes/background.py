"""How well a picture fits a class in words, on one scale for every class and model.

A raw logit says little by itself, because all captions resemble each other and every picture. A
fixed vocabulary shows what captions share. That is taken out of a class's text embedding, and what
is left is compared with the picture.

A broad class, such as "an animal", is a poor caption for any one of its members. Where the
vocabulary lists members, they are weighed against all of its other words.
"""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vitcli.classes.words import text_head
from vitcli.engines import LoadedModel
from vitcli.vectors import Array, dot_rows, unit_length

VERSION = 1
DEFAULT_MATCH = 0.5
# Directions in which the vocabulary's sum of squares is well over this are damped.
RIDGE = 1.0
TEMPERATURE = 0.02
# Log-odds of a match, fitted on the tuning classes of benchmarks/archive.py with two SigLIP models.
# The even point is the lowest at which no tuning job misfiles 5% of the other pictures.
SLOPE, EVEN_AT = 46.0, 0.165
BROAD_MEMBERS, BROAD_SLOPE, BROAD_BIAS = 2.07, 8.4, 2.2


@dataclass(frozen=True)
class Background:
    directions: Array  # (classes, width): what sets each class apart
    captions: Array  # (classes, width), centred like the words
    words: Array  # (words, width)
    members: dict[int, Array]
    """For each broad class, which words belong to it."""

    def matches(self, embedding: Array) -> Array:
        """From 0 to 1 for each class. None depends on the other classes."""
        picture = unit_length(embedding)
        likeness = dot_rows(self.directions, picture).astype(np.float64)
        odds = SLOPE * (likeness - EVEN_AT)
        if self.members:
            weights = np.exp(dot_rows(self.words, picture).astype(np.float64) / TEMPERATURE)
            for index, is_member in self.members.items():
                own = np.exp(float(self.captions[index] @ picture) / TEMPERATURE)
                lead = np.log((own + weights[is_member].sum()) / weights[~is_member].sum())
                odds[index] = BROAD_MEMBERS * lead + BROAD_SLOPE * likeness[index] + BROAD_BIAS
        return np.asarray(np.exp(-np.logaddexp(0, -odds)))


def background_of(model: LoadedModel, classes: Sequence[str], prompts: Sequence[str]) -> Background:
    groups = read_vocabulary()
    vocabulary = [word for words in groups.values() for word in words]
    texts = unit_length(text_head(model, [*classes, *vocabulary], prompts).weight)
    captions, words = np.split(texts - texts[len(classes) :].mean(0), [len(classes)])
    shared = np.linalg.solve(words @ words.T + RIDGE * np.eye(len(words)), words)
    directions = unit_length(captions - captions @ words.T @ shared).astype(np.float32)
    broad = {
        _plain(name): members for key, members in groups.items() for name in key.split(",") if name
    }
    members = {
        index: np.isin(vocabulary, broad[name])
        for index, name in enumerate(map(_plain, classes))
        if name in broad
    }
    return Background(directions, captions, words, members)


def read_vocabulary() -> dict[str, list[str]]:
    return tomllib.loads(Path(__file__).with_name("vocabulary.toml").read_text(encoding="utf-8"))


def _plain(name: str) -> str:
    """Without an article, a plural's s and capitals."""
    return re.sub(r"^(an?|the|some) |s$", "", " ".join(name.casefold().split()))
