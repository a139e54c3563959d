"""The fastest engine that a model, a device and the options allow."""

from importlib.util import find_spec

from vitcli.checkpoints import Checkpoint
from vitcli.engines.devices import resolve_device
from vitcli.engines.engine import Engine, EngineOptions
from vitcli.errors import UsageError
from vitcli.spec import Precision


def open_engine(checkpoint: Checkpoint, options: EngineOptions) -> Engine:
    spec = checkpoint.spec
    for name in ("batch_size", "threads"):
        if (value := getattr(options, name)) is not None and value < 1:
            raise UsageError(f"{name} is {value}. Give 1 or more.")
    precision = options.precision or spec.precision
    if spec.stages and precision != Precision.FLOAT32:
        raise UsageError(
            f"{checkpoint.name}: is optimised, which fixes its precision. Drop --dtype."
        )
    needs_float64 = precision == Precision.FLOAT64
    device = resolve_device(options.device, needs_float64)
    if device.startswith("cuda"):
        from vitcli.engines.cuda import CudaEngine

        return CudaEngine(checkpoint, options, device)
    if uses_openvino(options, device) and not needs_float64:
        from vitcli.engines.compiled import CompiledEngine

        return CompiledEngine(checkpoint, options)
    from vitcli.engines.eager import EagerEngine

    return EagerEngine(checkpoint, options, device)


def uses_openvino(options: EngineOptions, device: str) -> bool:
    return device == "cpu" and options.compile and find_spec("openvino") is not None
