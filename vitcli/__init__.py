"""Vision Transformers over files, folders and pipes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vitcli.errors import VitcliError

if TYPE_CHECKING:
    from vitcli.classes.scores import Prediction
    from vitcli.classifier import Classifier
    from vitcli.model.five_tensor import vit_classify
    from vitcli.results import Result

__version__ = "0.2.0"
__all__ = ["Classifier", "Prediction", "Result", "VitcliError", "vit_classify"]

# Imported on first use, because torch alone takes over a second.
_HOMES = {
    "Classifier": "vitcli.classifier",
    "Prediction": "vitcli.classes.scores",
    "Result": "vitcli.results",
    "vit_classify": "vitcli.model.five_tensor",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vitcli' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
