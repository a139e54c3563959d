"""`vitcli embed`."""

from functools import partial
from typing import Annotated

import typer

from vitcli.cli import options
from vitcli.spec import DEFAULT_MAX_PIXELS


def embed(
    context: typer.Context,
    inputs: options.Inputs,
    weights: options.Weights,
    output: options.Output = None,
    format: options.RecordFormat = None,
    normalize: Annotated[
        bool, typer.Option("--normalize", help="Scale each embedding to unit length.")
    ] = False,
    resume: options.Resume = False,
    exclude: options.Exclude = None,
    null: options.Null = False,
    shard: options.Shard = None,
    ray: options.Ray = None,
    num_heads: options.NumHeads = None,
    channels: options.Channels = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    resize: options.ResizeMode = None,
    resample: options.ResampleFilter = None,
    white_level: options.WhiteLevel = None,
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    batch_size: options.BatchSize = None,
    threads: options.Threads = None,
    compile: options.Compile = True,
    fast_decode: options.FastDecode = None,
    max_pixels: options.MaxPixels = DEFAULT_MAX_PIXELS,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Print the embedding of each picture: what the model's head reads.

    \b
    Examples:
      vitcli embed photos -w facebook/dinov2-small -o photos.parquet
      vitcli embed photos -w google/siglip-base-patch16-224 --normalize
    """
    from vitcli.cli.inputs import Inputs
    from vitcli.cli.streaming import open_for_streaming, stream_records
    from vitcli.cli.terminal import reporting
    from vitcli.output.records import Layout

    found = Inputs(context.params)
    with reporting(quiet, bar=not found.is_one_picture) as progress:
        classifier = open_for_streaming(context, found)
        layout = Layout("embedding", classifier.spec.embedding_width, classifier.output_dtype)
        run = partial(classifier.embed, normalize=normalize)
        settings: dict[str, object] = {"--normalize": normalize}
        code = stream_records(context, found, classifier, layout, run, settings, progress)
    raise typer.Exit(code)
