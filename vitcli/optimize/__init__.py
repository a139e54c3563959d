"""Finding the fastest form of a model that keeps its answers on a user's own pictures."""

from vitcli.optimize.job import optimize

__all__ = ["optimize"]
