"""What a run leaves beside its model: a checkpoint while it lasts, its history and suspects."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, fields
from pathlib import Path
from typing import NamedTuple

from vitcli.checkpoints.tensor_files import TensorFiles, save_tensors
from vitcli.errors import UsageError
from vitcli.model.weights import parts_named
from vitcli.output.text import csv_cells, path_cell, text_cell
from vitcli.storage.atomic import replacing, write_whole
from vitcli.storage.outputs import MODEL_SUFFIXES, RunIdentity, claim
from vitcli.training.held_out import Suspect
from vitcli.training.loop import Epoch, State, load_into
from vitcli.vectors import Tensors

FORMAT_KEY = "vitcli_training_format"
# Format 1 was written when flips and the backbone's crop were defaults, and splits ignored groups.
FIRST_FORMAT, FORMAT_VERSION = "1", "2"


class Begun(NamedTuple):
    """What an unfinished run settled at its start."""

    identity: RunIdentity
    held_out: set[str] | None
    """Digests. They were chosen from features, which another CPU would round otherwise."""

    @property
    def is_first_format(self) -> bool:
        return self.held_out is None


class RunRecords:
    def __init__(self, output: Path) -> None:
        self.model = output
        self.checkpoint, self.csv, self.plot, self.suspects = (
            output.with_name(f"{output.stem}.{ending}")
            for ending in ("checkpoint.safetensors", "history.csv", "history.png", "suspects.csv")
        )

    @contextmanager
    def claimed(self, inputs: list[Path], overwrite: bool, resume: bool) -> Iterator[None]:
        """Only a run that was let in left a checkpoint, so resuming it may replace the model."""
        way_out = "--resume to continue that unfinished run or --overwrite to start again"
        may_replace = overwrite or (resume and self.checkpoint.exists())
        with ExitStack() as claims:
            claims.enter_context(claim(self.checkpoint, may_replace, inputs, way_out=way_out))
            claims.enter_context(claim(self.model, may_replace, inputs, MODEL_SUFFIXES))
            for path in (self.csv, self.plot, self.suspects):
                claims.enter_context(claim(path, may_replace, inputs))
            yield

    def save(self, parameters: Tensors, state: State, begun: Begun) -> None:
        groups = {"parameters": parameters, "best": state.best, "moments": state.moments}
        tensors = {
            f"{group}.{k}": v for group, members in groups.items() for k, v in members.items()
        }
        metadata = {
            FORMAT_KEY: FIRST_FORMAT if begun.is_first_format else FORMAT_VERSION,
            "identity": json.dumps(begun.identity),
            "held_out": " ".join(sorted(begun.held_out or ())),
            "history": json.dumps(list(map(astuple, state.history))),
        }
        save_tensors(self.checkpoint, tensors, metadata)

    def begun(self) -> Begun | None:
        if not self.checkpoint.exists():
            return None
        metadata = TensorFiles(self.checkpoint).metadata
        if (version := metadata.get(FORMAT_KEY)) not in (FIRST_FORMAT, FORMAT_VERSION):
            raise UsageError(
                f"{self.checkpoint}: is no checkpoint of this vitcli. Upgrade, or move it."
            )
        held_out = None if version == FIRST_FORMAT else set(metadata["held_out"].split())
        return Begun(json.loads(metadata["identity"]), held_out)

    def restore(self, parameters: Tensors) -> State:
        """Load the checkpoint into `parameters`."""
        files = TensorFiles(self.checkpoint)
        tensors = files.read(files.infos)
        load_into(parameters, parts_named(tensors, "parameters"))
        history = [Epoch(*row) for row in json.loads(files.metadata["history"])]
        return State(parts_named(tensors, "best"), parts_named(tensors, "moments"), history)

    def write_csv(self, history: list[Epoch]) -> None:
        _write_rows(self.csv, [[field.name for field in fields(Epoch)], *map(astuple, history[1:])])

    def write_suspects(self, suspects: list[Suspect]) -> None:
        rows = [
            (path_cell(path), text_cell(label), text_cell(suggested), score)
            for path, label, suggested, score in suspects
        ]
        _write_rows(self.suspects, [Suspect._fields, *rows])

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


def _write_rows(path: Path, rows: Iterable[Iterable[object]]) -> None:
    text = "".join(f"{csv_cells(row)}\n" for row in rows)
    write_whole(path, text.encode(errors="surrogateescape"))
