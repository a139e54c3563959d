"""The groups of options that commands share."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vitcli.output.formats import Format
from vitcli.spec import DEFAULT_MAX_PIXELS, DEFAULT_PROMPT, Precision, Resample, Resize, Scoring


class Summary(StrEnum):
    TABLE = "table"
    JSON = "json"


INPUTS_HELP = "Pictures, folders, tensor batches, s3:// or gs:// URLs, or - for paths on stdin."
PROMPT_HELP = f"Sentence around a class; several are averaged. Default: {DEFAULT_PROMPT}"
WEIGHTS_HELP = "A weights file, a checkpoint folder, or a hub name (name@revision too)."

SummaryFormat = Annotated[Summary, Option(help="A table for people, or JSON.")]
ModelOutput = Annotated[Path, Option("--output", "-o", help="The model file to write.")]
RecordsOutput = Annotated[Path | None, Option("--output", "-o", help="Default: stdout.")]
RecordsFormat = Annotated[
    Format | None,
    Option(help="Default: the output's suffix, else jsonl in a pipe and table on a terminal."),
]
Report = Annotated[
    Path | None, Option(metavar="FILE.html", help="Also write a page of thumbnails.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an output that exists.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="No progress or notes; errors only.")]
Seed = Annotated[int, Option(min=0, metavar="N", help="Seed of every random choice.")]
Exclude = Annotated[
    list[str] | None, Option(metavar="GLOB", help="Pass over such names or paths. Repeat it.")
]
BatchSize = Annotated[int | None, Option(min=1, max=65536, metavar="N", help="Pictures at once.")]


@dataclass(frozen=True)
class InputOptions:
    section = "Input"

    inputs: Annotated[list[str], Argument(metavar="INPUT...", help=INPUTS_HELP)]
    exclude: Exclude = None
    null: Annotated[bool, Option("--null", "-0", help="Paths on stdin end in NUL.")] = False


@dataclass(frozen=True)
class DataOptions:
    section = "Input"

    data: Annotated[
        Path, Argument(metavar="DATA", help="Class folders, or a CSV or JSON of path and label.")
    ]
    exclude: Exclude = None
    path_column: Annotated[str | None, Option(metavar="NAME", help="A list's column of paths.")] = (
        None
    )
    label_column: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Its column of labels. Repeat it for several."),
    ] = None


@dataclass(frozen=True)
class OutputOptions:
    section = "Output"

    output: RecordsOutput = None
    format: RecordsFormat = None
    resume: Annotated[
        bool, Option("--resume", help="Continue the output: skip what it holds, retry what failed.")
    ] = False
    overwrite: Overwrite = False
    quiet: Quiet = False

    @property
    def path(self) -> Path | None:
        return None if self.output == Path("-") else self.output


@dataclass(frozen=True)
class OverrideOptions:
    section = "Checkpoint"

    num_heads: Annotated[
        int | None, Option(min=1, metavar="N", help="Heads of a five-tensor model.")
    ] = None
    channels: Annotated[int | None, Option(min=1, metavar="N", help="Its channels.")] = None
    size: Annotated[str | None, Option(metavar="HxW", help="Input size: 384, or 224x320.")] = None
    mean: Annotated[str | None, Option(metavar="R,G,B", help="Taken from values in [0, 1].")] = None
    std: Annotated[str | None, Option(metavar="R,G,B", help="Divides them after that.")] = None
    resize: Annotated[Resize | None, Option(help="How a picture is fitted to that size.")] = None
    resample: Annotated[Resample | None, Option(help="Filter for resizing.")] = None
    white_level: Annotated[
        str | None, Option(metavar="N|max", help="The value of white in pictures of over 8 bits.")
    ] = None
    scoring: Annotated[
        Scoring | None, Option(help="What the logits mean, if the file does not say.")
    ] = None
    base: Annotated[
        str | None,
        Option(
            metavar="WEIGHTS",
            help="The model that an adapter or a bare state dict was trained from.",
        ),
    ] = None


@dataclass(frozen=True)
class CheckpointOptions:
    section = "Checkpoint"

    weights: Annotated[str, Option("--weights", "-w", metavar="WEIGHTS", help=WEIGHTS_HELP)]
    overrides: OverrideOptions


@dataclass(frozen=True)
class LabelOptions:
    section = "Classes"

    labels: Annotated[Path | None, Option(help="Names of the classes: one a line, or JSON.")] = None


@dataclass(frozen=True)
class ClassOptions(LabelOptions):
    class_: Annotated[
        list[str] | None,
        Option("--class", metavar="TEXT", help="A class in words, for CLIP or SigLIP. Repeat it."),
    ] = None
    classes: Annotated[Path | None, Option(help="Classes in words: one a line, or JSON.")] = None
    prompt: Annotated[list[str] | None, Option(metavar="TEXT", help=PROMPT_HELP)] = None


@dataclass(frozen=True)
class DeviceOptions:
    section = "Engine"

    device: Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")] = "auto"
    threads: Annotated[
        int | None, Option(min=1, max=1024, metavar="N", help="CPU threads. Default: every core.")
    ] = None
    max_pixels: Annotated[
        int, Option(min=1, metavar="N", help="Refuse pictures with more pixels.")
    ] = DEFAULT_MAX_PIXELS


@dataclass(frozen=True)
class ArithmeticOptions(DeviceOptions):
    dtype: Annotated[
        Precision | None, Option(help="Arithmetic. Default: float32; float64 for a float64 file.")
    ] = None
    compile: Annotated[bool, Option(help="--no-compile runs plain torch.")] = True
    index: Annotated[
        Path | None,
        Option(metavar="FILE", help="Keep embeddings here; only new pictures reach the model."),
    ] = None


@dataclass(frozen=True)
class EngineOptions(ArithmeticOptions):
    batch_size: BatchSize = None
    fast_decode: Annotated[
        bool | None, Option(help="Decode large JPEGs at reduced size. Default: in lossy modes.")
    ] = None


@dataclass(frozen=True)
class RecordOptions:
    """Of the commands that write a record for each picture."""

    section = "Many machines"

    inputs: InputOptions
    checkpoint: CheckpointOptions
    output: OutputOptions
    engine: EngineOptions
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Take stable part I (from 1) of N.")
    ] = None
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on a Ray cluster; `local` starts one.")
    ] = None
