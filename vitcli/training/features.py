"""Embeddings of training pictures from the fast engine, through the user's index or the cache's."""

import os
from collections.abc import Iterable, Iterator

from vitcli.engines import LoadedModel
from vitcli.engines.loaded import Runner
from vitcli.engines.pipeline import Row, report_skipped, run_pipeline
from vitcli.images.sources import Source
from vitcli.indexing import IndexedRunner
from vitcli.progress import Progress
from vitcli.storage import cache
from vitcli.training.augmentation import AugmentingLoader
from vitcli.training.recipe import Recipe
from vitcli.training.splitting import Example
from vitcli.vectors import Array


def embed_examples(
    backbone: LoadedModel,
    data: str,
    examples: list[Example],
    progress: Progress,
    recipe: Recipe,
    view: int = 0,
) -> dict[str, Array]:
    """Embeddings by digest, without the unreadable pictures. View 0 is not augmented."""
    loader = backbone.loader
    if view:
        digests = {example.source.path: example.digest for example in examples}
        seed = f"{recipe.seed} view {view}"
        loader = AugmentingLoader(**vars(loader), kinds=recipe.augment, seed=seed, digests=digests)

    def compute(_: LoadedModel, sources: Iterable[Source], __: object) -> Iterator[Row]:
        return run_pipeline(sources, loader, backbone.engine)

    def features_from(runner: Runner) -> dict[str, Array]:
        rows = runner(backbone, (example.source for example in examples), None)
        step = f"Features of view {view}" if view else "Features"
        features = {}
        tracked = progress.track(rows, step, len(examples))
        for (source, row), example in zip(tracked, examples, strict=True):
            if isinstance(row, str):
                report_skipped(source, row)
            else:
                features[example.digest] = row.embeddings.astype("float32")
        return features

    if backbone.index and not view:
        return features_from(IndexedRunner(backbone.index, compute))
    augmentation = (recipe.augment, recipe.seed, view) if view else None
    place = os.path.abspath(data)
    key = cache.key_of(backbone.fingerprint(), cache.code_version(), place, augmentation)
    with cache.growing_entry(key) as path:
        return features_from(IndexedRunner(path, compute))
    return features_from(compute)  # the cache could not be used
