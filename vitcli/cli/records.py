"""What `classify` and `embed` share: from their options to a model, inputs and a destination."""

import sys
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from vitcli.classifier import Classifier
from vitcli.cli.inputs import Inputs
from vitcli.cli.models import named_files, open_classifier
from vitcli.cli.options import ClassOptions, RecordOptions
from vitcli.cli.streaming import Run, stream
from vitcli.cli.terminal import data_stream
from vitcli.output.destination import Destination, open_file
from vitcli.output.formats import choose_format
from vitcli.output.records import Layout
from vitcli.progress import Progress
from vitcli.spec import Precision
from vitcli.storage.cache import key_of

STDIN = 0


@dataclass(frozen=True)
class RecordRun:
    options: RecordOptions
    classes: ClassOptions
    inputs: Inputs
    progress: Progress

    @cached_property
    def classifier(self) -> Classifier:
        options, runner = self.options, None
        if options.ray:
            from vitcli.distributed import RayRunner

            runner = RayRunner(options.ray)
        is_one, is_file = self.inputs.is_one_picture, options.output.path is not None
        return open_classifier(
            options.checkpoint, options.engine, self.classes, runner, is_one, is_file
        )

    @property
    def read(self) -> list[str | Path | int]:
        """What no output may replace."""
        return [*self.inputs.names, *named_files(self.classifier, self.classes), STDIN]

    def write(
        self, run: Run, layout: Layout, settings: dict[str, object], sorted_into: Path | None = None
    ) -> int:
        """Write a record for each input, and return the exit code."""
        output, classifier = self.options.output, self.classifier
        format = choose_format(output.format, output.path, sys.stdout.isatty())
        if classifier.model.options.precision == Precision.FLOAT64:
            layout = replace(layout, dtype="float64")
        if output.path is None:
            stdout = Destination(data_stream(self.progress), format, layout)
            if output.resume:
                stdout.resume(sorted_into)
            return stream(self.inputs, run, stdout, self.progress, classifier)
        shows_labels = layout.top_k or {"label", "keywords", "destination"} & set(layout.extras)
        identity = {
            "model or preprocessing": classifier.fingerprint,
            "format or set of fields": key_of(format, layout),
            "list of labels": key_of(classifier.labels if shows_labels else ()),
            **{name: key_of(value) for name, value in settings.items()},
        }
        may_exist = output.overwrite or output.resume
        with open_file(output.path, format, layout, identity, self.read, may_exist) as file:
            if output.resume:
                file.resume(sorted_into)
            return stream(self.inputs, run, file, self.progress, classifier)
