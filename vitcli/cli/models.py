"""From a command's options to a loaded model."""

from pathlib import Path

from vitcli.checkpoints import Checkpoint, open_checkpoint
from vitcli.checkpoints.settings import parse_overrides
from vitcli.classes.labels import read_labels
from vitcli.classifier import Classifier
from vitcli.cli import options
from vitcli.engines.loaded import Runner


def read_checkpoint(checkpoint: options.CheckpointOptions) -> Checkpoint:
    return open_checkpoint(checkpoint.weights, parse_overrides(**vars(checkpoint.overrides)))


def open_classifier(
    checkpoint: options.CheckpointOptions,
    device: options.DeviceOptions,
    labels: options.LabelOptions,
    runner: Runner | None = None,
    low_latency: bool = False,
    identify: bool = False,
) -> Classifier:
    """Options that a command does not have keep their defaults."""
    engine, classes = options.EngineOptions(**vars(device)), options.ClassOptions(**vars(labels))
    listed = read_labels(classes.classes) if classes.classes else ()
    return Classifier(
        read_checkpoint(checkpoint),
        labels=classes.labels,
        classes=[*(classes.class_ or ()), *listed],
        prompts=classes.prompt,
        device=engine.device,
        dtype=engine.dtype,
        batch_size=engine.batch_size,
        threads=engine.threads,
        compile=engine.compile,
        low_latency=low_latency,
        fast_decode=engine.fast_decode,
        max_pixels=engine.max_pixels,
        index=engine.index,
        runner=runner,
        identify=identify,
    )


def named_files(classifier: Classifier, classes: options.ClassOptions) -> list[Path]:
    """The files that the model was made from and its index, which no output may replace."""
    lists = filter(None, (classes.labels, classes.classes, classifier.model.index))
    return [*classifier.model.checkpoint.files_and_configs, *lists]


def describe_checks(classifier: Classifier) -> str:
    """For the closing line of a run. Ends in a space, unless it is empty."""
    if classifier.checks:
        return f"{classifier.checks} "
    if classifier.model.spec.stages and not classifier.model.spec.promise:
        return (
            "The answers are unchecked: optimise this model's source again to have them checked. "
        )
    return ""
