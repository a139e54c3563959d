"""From a command's options to a loaded model."""

from pathlib import Path
from typing import Any

import typer

from vitcli.checkpoints.labels import read_labels
from vitcli.classifier import Classifier
from vitcli.cli.options import CHECKPOINT_OPTIONS, ENGINE_OPTIONS, given


def open_classifier(context: typer.Context, **more: Any) -> Classifier:
    options = context.params
    listed = read_labels(Path(options["classes"])) if options.get("classes") else ()
    return Classifier(
        options["weights"],
        labels=options.get("labels"),
        classes=[*(options.get("class_") or ()), *listed],
        prompts=options.get("prompt"),
        **given(context, CHECKPOINT_OPTIONS + ENGINE_OPTIONS) | more,
    )


def named_files(context: typer.Context, classifier: Classifier) -> list[Path]:
    """The files that the model was made from, which no output may replace."""
    lists = (context.params.get(name) for name in ("labels", "classes"))
    return [*classifier.checkpoint.files_and_configs, *map(Path, filter(None, lists))]
