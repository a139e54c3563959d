"""The classes of ImageNet-1k. Their ids and names are WordNet's (Princeton University)."""

from functools import cache
from pathlib import Path


@cache
def imagenet_classes() -> dict[str, str]:
    """Synset id to name, in class order."""
    lines = Path(__file__).with_name("imagenet.tsv").read_text(encoding="utf-8").splitlines()
    return dict(line.split("\t") for line in lines)
