"""`vitcli export`."""

from vitcli.cli import options


def export(
    checkpoint: options.CheckpointOptions,
    classes: options.ClassOptions,
    output: options.ModelOutput,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Write the exact model as ONNX.

    Its input is pixel_values, (N, C, H, W), and its outputs are logits and embedding. The labels
    and the preprocessing are in its metadata. Needs the `export` extra.

    \b
    Examples:
      vitcli export -w fruit.safetensors -o fruit.onnx
      vitcli export -w google/siglip-base-patch16-224 --class cat --class dog -o pets.onnx
    """
    from vitcli.cli.models import named_files, open_classifier
    from vitcli.cli.terminal import log, reporting
    from vitcli.export import export

    with reporting(quiet):
        classifier = open_classifier(checkpoint, options.DeviceOptions(device="cpu"), classes)
        export(classifier, output, overwrite=overwrite, inputs=named_files(classifier, classes))
        headless = "" if classifier.labels else " It has no head, so its one output is embedding."
        log.info("Wrote %s.%s", output, headless)
