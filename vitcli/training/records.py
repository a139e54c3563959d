"""What a run leaves beside its model: a checkpoint while it lasts, and its history."""

import csv
import io
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, fields
from pathlib import Path

import torch

from vitcli.checkpoints.tensor_files import TensorFiles, save_tensors
from vitcli.errors import UsageError
from vitcli.model.weights import parts_named
from vitcli.storage.atomic import replacing, write_whole
from vitcli.storage.outputs import MODEL_SUFFIXES, RunIdentity, claim, refuse_other_run
from vitcli.training.loop import Epoch, State
from vitcli.vectors import Tensors

FORMAT_KEY = "vitcli_training_format"
FORMAT_VERSION = "1"


class RunRecords:
    def __init__(self, output: Path) -> None:
        self.model = output
        self.checkpoint, self.csv, self.plot = (
            output.with_name(f"{output.stem}.{ending}")
            for ending in ("checkpoint.safetensors", "history.csv", "history.png")
        )

    @contextmanager
    def claimed(self, inputs: list[Path], overwrite: bool, resume: bool) -> Iterator[None]:
        """Only a run that was let in left a checkpoint, so resuming it may replace the model."""
        way_out = "--resume to continue that unfinished run or --overwrite to start again"
        may_replace = overwrite or (resume and self.checkpoint.exists())
        with ExitStack() as claims:
            claims.enter_context(claim(self.checkpoint, may_replace, inputs, way_out=way_out))
            claims.enter_context(claim(self.model, may_replace, inputs, MODEL_SUFFIXES))
            for path in (self.csv, self.plot):
                claims.enter_context(claim(path, may_replace, inputs))
            yield

    def save(self, parameters: Tensors, state: State, identity: RunIdentity) -> None:
        groups = {"parameters": parameters, "best": state.best, "moments": state.moments}
        tensors = {
            f"{group}.{k}": v for group, members in groups.items() for k, v in members.items()
        }
        metadata = {
            FORMAT_KEY: FORMAT_VERSION,
            "identity": json.dumps(identity),
            "history": json.dumps(list(map(astuple, state.history))),
        }
        save_tensors(self.checkpoint, tensors, metadata)

    def restore(self, parameters: Tensors, identity: RunIdentity) -> State | None:
        """Load the checkpoint, if there is one, into `parameters`."""
        if not self.checkpoint.exists():
            return None
        files = TensorFiles(self.checkpoint)
        if files.metadata.get(FORMAT_KEY) != FORMAT_VERSION:
            raise UsageError(
                f"{self.checkpoint}: is no checkpoint of this vitcli. Upgrade, or move it."
            )
        refuse_other_run(self.checkpoint, json.loads(files.metadata["identity"]), identity)
        tensors = files.read(files.infos)
        load_into(parameters, parts_named(tensors, "parameters"))
        history = [Epoch(*row) for row in json.loads(files.metadata["history"])]
        return State(parts_named(tensors, "best"), parts_named(tensors, "moments"), history)

    def write_csv(self, history: list[Epoch]) -> None:
        text = io.StringIO()
        header = [field.name for field in fields(Epoch)]
        csv.writer(text, lineterminator="\n").writerows([header, *map(astuple, history[1:])])
        write_whole(self.csv, text.getvalue().encode())

    def write_plot(self, history: list[Epoch]) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 3.4), layout="constrained")
        epochs = history[1:]
        for axes, measure in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
            for side, label in (("train", "training"), ("val", "validation")):
                values = [getattr(epoch, f"{side}_{measure}") for epoch in epochs]
                axes.plot([epoch.epoch for epoch in epochs], values, ".-", label=label)
            axes.set(xlabel="epoch", ylabel=measure)
            axes.locator_params(axis="x", integer=True)
            axes.legend()
        with replacing(self.plot) as scratch:
            figure.savefig(scratch, format="png", dpi=110)


@torch.no_grad()
def load_into(parameters: Tensors, values: Tensors) -> None:
    for name, parameter in parameters.items():
        parameter.copy_(values[name])
