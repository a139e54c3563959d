"""Measuring a classifier against labelled pictures."""

from vitcli.evaluate.job import Evaluation, evaluate

__all__ = ["Evaluation", "evaluate"]
