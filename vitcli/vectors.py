"""Embeddings: remembering them between runs, and comparing their directions."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from vitcli.storage import cache

Vectors = NDArray[Any]


def unit_length(vectors: Vectors) -> Vectors:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, np.finfo(vectors.dtype).tiny))


def dot_rows(rows: Vectors, vector: Vectors) -> Vectors:
    # einsum starts no BLAS threads, which would spin on the cores that the engine needs.
    return np.asarray(np.einsum("cd,d->c", rows, vector))


def fetch_vectors(key: str) -> dict[str, Vectors]:
    entry = cache.fetch(key)
    try:
        stored = msgspec.msgpack.decode(entry.read_bytes(), type=dict[str, bytes]) if entry else {}
    except OSError:  # evicted by a parallel run
        return {}
    return {name: np.frombuffer(content, "<f4") for name, content in stored.items()}


def store_vectors(key: str, vectors: dict[str, Vectors]) -> None:
    content = {name: np.ascontiguousarray(vector, "<f4").data for name, vector in vectors.items()}
    cache.store(key, lambda path: path.write_bytes(msgspec.msgpack.encode(content)))
