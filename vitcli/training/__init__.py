"""Training on labelled pictures: a new head, fine-tuned blocks, or a model from scratch."""

from vitcli.images.label_columns import Columns
from vitcli.training.job import train
from vitcli.training.recipe import Recipe
from vitcli.training.scratch import Scratch

__all__ = ["Columns", "Recipe", "Scratch", "train"]
