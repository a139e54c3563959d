"""Arrays, and comparing their directions."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Array = NDArray[Any]
Tensors = dict[str, "Tensor"]


def unit_length(vectors: Array) -> Array:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, np.finfo(vectors.dtype).tiny))


def dot_rows(rows: Array, vector: Array) -> Array:
    # einsum starts no BLAS threads, which would spin on the cores that the engine needs.
    return np.asarray(np.einsum("cd,d->c", rows, vector))
