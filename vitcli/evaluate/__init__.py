"""Measuring a classifier against labelled pictures."""

from vitcli.evaluate.evaluation import Evaluation
from vitcli.evaluate.job import evaluate

__all__ = ["Evaluation", "evaluate"]
