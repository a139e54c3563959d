"""The config of a fine-tuned timm model, from its base's and from the options of train.py."""

from dataclasses import replace

from vitcli.checkpoints.configs import ConfigFile
from vitcli.checkpoints.tensor_files import TensorFiles
from vitcli.errors import WeightsError

DATA_OPTIONS = ("input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode")


def suggested_base(files: TensorFiles) -> str | None:
    """The hub's name for the model that the run started from."""
    model = str(files.training.get("model") or "")
    if ":" in model:  # hf-hub:NAME or local-dir:FOLDER
        return model.partition(":")[2]
    return f"timm/{model}{'' if '.' in model else '.TAG'}" if model else None


def with_base_preprocessing(own: ConfigFile, base: ConfigFile) -> ConfigFile:
    stated, inherited = (c.values.get("pretrained_cfg", c.values) for c in (own, base))
    pretrained = {key: inherited[key] for key in DATA_OPTIONS if key in inherited} | stated
    is_borrowed = "input_size" not in stated
    return replace(own, values=own.values | {"pretrained_cfg": pretrained}, is_borrowed=is_borrowed)


def with_training_options(config: ConfigFile, files: TensorFiles) -> ConfigFile:
    options, values = files.training, config.values
    if not options or config.library != "timm":
        return config
    pretrained = dict(values.get("pretrained_cfg", values))
    architecture = values["architecture"]
    if (model := options.get("model")) and ":" not in model:
        trained, _, tag = model.partition(".")
        # timm keeps one set of weights for a CLIP model's two activations.
        names = {name.replace("_quickgelu", "") for name in (trained, architecture)}
        if len(names) > 1 or tag not in ("", pretrained.get("tag") or tag):
            raise WeightsError(
                f"{files.path}: was trained from {model}, but {config.path} is another model's. "
                f"Use --base {suggested_base(files)}."
            )
        architecture = trained
    arguments = (values.get("model_args") or {}) | (options.get("model_kwargs") or {})
    if pooling := options.get("gp"):
        arguments["global_pool"] = pooling
    if side := options.get("img_size"):
        pretrained["input_size"] = (options.get("in_chans") or 3, side, side)
    pretrained |= {key: options[key] for key in DATA_OPTIONS if options.get(key)}
    if side or options.get("input_size"):
        arguments["img_size"] = pretrained["input_size"][1:]
    changes = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": pretrained}
    pooled = {"global_pool": arguments["global_pool"]} if "global_pool" in arguments else {}
    return replace(config, values=values | changes | pooled)
