"""Embeddings of training pictures from the fast engine, cached by content."""

import os
import time

from vitcli.engines import LoadedModel
from vitcli.engines.pipeline import report_skipped, run_pipeline
from vitcli.progress import Progress
from vitcli.storage import cache
from vitcli.storage.vector_cache import fetch_vectors, store_vectors
from vitcli.training.augmentation import AugmentingLoader
from vitcli.training.recipe import Recipe
from vitcli.training.splitting import Example
from vitcli.vectors import Array

# Saving at growing intervals bounds both what a kill loses and the time spent rewriting.
FIRST_SAVE_AFTER_S = 30
SAVE_INTERVAL_GROWTH = 1.5


def embed_examples(
    backbone: LoadedModel,
    data: str,
    examples: list[Example],
    progress: Progress,
    recipe: Recipe,
    view: int = 0,
) -> dict[str, Array]:
    """Embeddings by digest, without the unreadable pictures. View 0 is not augmented."""
    augmentation = (recipe.augment, recipe.seed, view) if view else None
    place = os.path.abspath(data)
    key = cache.key_of(
        "features", backbone.fingerprint(), cache.code_version(), place, augmentation
    )
    stored = fetch_vectors(key)
    features = {e.digest: stored[e.digest] for e in examples if e.digest in stored}
    missing = [example for example in examples if example.digest not in features]
    if not missing:
        return features
    loader = backbone.loader
    if view:
        digests = {example.source.path: example.digest for example in missing}
        seed = f"{recipe.seed} view {view}"
        loader = AugmentingLoader(**vars(loader), kinds=recipe.augment, seed=seed, digests=digests)
    rows = run_pipeline((e.source for e in missing), loader, backbone.engine)
    tracked = progress.track(rows, f"Features of view {view}" if view else "Features", len(missing))
    started, save_at, saved = time.monotonic(), float(FIRST_SAVE_AFTER_S), len(features)
    try:
        for (source, row), example in zip(tracked, missing, strict=True):
            if isinstance(row, str):
                report_skipped(source, row)
            else:
                features[example.digest] = row.embeddings.astype("float32")
            if time.monotonic() - started > save_at:
                store_vectors(key, features)
                save_at, saved = save_at * SAVE_INTERVAL_GROWTH, len(features)
    finally:
        if len(features) > saved:
            store_vectors(key, features)
    return features
