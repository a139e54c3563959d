"""Named vectors, remembered between runs."""

import msgspec
import numpy as np

from vitcli.storage import cache
from vitcli.vectors import Array


def fetch_vectors(key: str) -> dict[str, Array]:
    entry = cache.fetch(key)
    try:
        stored = msgspec.msgpack.decode(entry.read_bytes(), type=dict[str, bytes]) if entry else {}
    except OSError:  # evicted by a parallel run
        return {}
    return {name: np.frombuffer(content, "<f4") for name, content in stored.items()}


def store_vectors(key: str, vectors: dict[str, Array]) -> None:
    content = {name: np.ascontiguousarray(vector, "<f4").data for name, vector in vectors.items()}
    cache.store(key, lambda path: path.write_bytes(msgspec.msgpack.encode(content)))
