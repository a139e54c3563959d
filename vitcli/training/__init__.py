"""Training on labelled pictures: a new head, fine-tuned blocks, or a model from scratch."""

from vitcli.training.job import train
from vitcli.training.recipe import Recipe
from vitcli.training.scratch import Scratch

__all__ = ["Recipe", "Scratch", "train"]
