"""Finding weights and bending each family of checkpoint to the one forward pass."""

from vitcli.checkpoints.checkpoint import Checkpoint
from vitcli.checkpoints.opening import Weights, open_checkpoint

__all__ = ["Checkpoint", "Weights", "open_checkpoint"]
