"""Showing which parts of a picture speak for a class."""

from vitcli.explain.job import Explainer, Explanation

__all__ = ["Explainer", "Explanation"]
