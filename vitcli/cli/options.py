"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from vitcli.spec import Format, Precision, Resample, Resize


class Summary(StrEnum):
    TABLE = "table"
    JSON = "json"


SummaryFormat = Annotated[Summary, Option(help="A table for people, or JSON.")]
Inputs = Annotated[
    list[str],
    Argument(
        metavar="INPUT...",
        help="Pictures, folders, tensor batches, s3:// or gs:// URLs, or - for paths on stdin.",
    ),
]
Data = Annotated[
    Path, Argument(metavar="DATA", help="Class folders, or a CSV or JSON of path and label.")
]
WEIGHTS_HELP = "A weights file, a checkpoint folder, or a hub name (name@revision too)."
Weights = Annotated[str, Option("--weights", "-w", metavar="WEIGHTS", help=WEIGHTS_HELP)]

Output = Annotated[Path | None, Option("--output", "-o", help="Write here instead of stdout.")]
ModelOutput = Annotated[Path, Option("--output", "-o", help="The model file to write.")]
RecordFormat = Annotated[
    Format | None,
    Option(help="Default: the output's suffix, else jsonl in a pipe and table on a terminal."),
]
Resume = Annotated[
    bool, Option("--resume", help="Continue the output: skip what it holds, retry what failed.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an output that exists.")]
Null = Annotated[bool, Option("--null", "-0", help="Paths on stdin end in NUL (find -print0).")]
Exclude = Annotated[
    list[str] | None,
    Option(metavar="GLOB", help="Pass over files and folders with such a name or path. Repeat it."),
]
Shard = Annotated[
    str | None, Option(metavar="I/N", help="Take stable part I of N of the inputs; I is from 1.")
]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on a Ray cluster; `local` starts one.")
]
Quiet = Annotated[bool, Option("--quiet", "-q", help="No progress or notes; errors only.")]
Seed = Annotated[int, Option(min=0, help="Seed of every random choice.")]

Labels = Annotated[Path | None, Option(help="Names of the classes: one per line, or JSON.")]
Class = Annotated[
    list[str] | None, Option("--class", help="A class in words, for CLIP or SigLIP. Repeat it.")
]
ClassesFile = Annotated[Path | None, Option(help="Classes in words: one per line, or JSON.")]
Prompt = Annotated[
    list[str] | None,
    Option(help="Sentence around a class; several are averaged. Default: This is a photo of {}."),
]

NumHeads = Annotated[int | None, Option(min=1, help="Attention heads of a five-tensor model.")]
Channels = Annotated[int | None, Option(min=1, help="Channels of a five-tensor model.")]
Size = Annotated[str | None, Option(metavar="HxW", help="Input size, such as 384 or 224x320.")]
Mean = Annotated[str | None, Option(metavar="R,G,B", help="Subtracted from values in [0, 1].")]
Std = Annotated[str | None, Option(metavar="R,G,B", help="Divides them after that.")]
ResizeMode = Annotated[Resize | None, Option(help="How a picture is fitted to the input size.")]
ResampleFilter = Annotated[Resample | None, Option(help="Filter for resizing.")]
WhiteLevel = Annotated[
    str | None,
    Option(metavar="N|max", help="The value of white in pictures of more than 8 bits."),
]

Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Dtype = Annotated[
    Precision | None, Option(help="Arithmetic. Default: float32; float64 for a float64 file.")
]
BatchSize = Annotated[int | None, Option(min=1, max=65536, help="Pictures in a batch.")]
Threads = Annotated[int | None, Option(min=1, max=1024, help="CPU threads. Default: every core.")]
Compile = Annotated[bool, Option(help="Compile the model; --no-compile runs plain torch.")]
FastDecode = Annotated[
    bool | None,
    Option(
        "--fast-decode/--no-fast-decode",
        help="Decode large JPEGs at reduced size. Default: only in lossy modes.",
    ),
]
MaxPixels = Annotated[int, Option(min=1, help="Refuse pictures with more pixels.")]

CHECKPOINT_OPTIONS = (
    "num_heads",
    "channels",
    "size",
    "mean",
    "std",
    "resize",
    "resample",
    "white_level",
)
ENGINE_OPTIONS = (
    "device",
    "dtype",
    "batch_size",
    "threads",
    "compile",
    "fast_decode",
    "max_pixels",
)


def given(context: Context, names: tuple[str, ...]) -> dict[str, Any]:
    """The values of those of the named options that the running command has."""
    return {name: context.params[name] for name in names if name in context.params}
