"""Models, pictures and command runners that tests share."""

import csv
import io
import json
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from reference import reference_logits
from safetensors.torch import save_file

from vitcli import Classifier
from vitcli.checkpoints.native import save_native
from vitcli.cli.main import main
from vitcli.cli.signals import STOPS
from vitcli.engines.network import packed
from vitcli.optimize.calibration import Calibration
from vitcli.optimize.watching import Watcher
from vitcli.progress import SILENT
from vitcli.spec import Form, Promise

ROOT = Path(__file__).parent.parent
DATA = ROOT.parent / "shared" / "data"
SAMPLES = ROOT / "sample_weights"
STORED = ROOT / "tests" / "stored"
VITCLI = [sys.executable, "-m", "vitcli"]

needs_data = pytest.mark.skipif(
    not DATA.is_dir(), reason=f"the public test files are not in {DATA}"
)


def five_tensors(
    channels=3, patch=4, patches=16, width=16, depth=2, classes=5, dtype=torch.float32, seed=0
):
    generator = torch.Generator().manual_seed(seed)
    shapes = {
        "w_proj": (channels * patch * patch, width),
        "cls_token": (width,),
        "pos_embed": (patches + 1, width),
        "blocks_weights": (depth, 6, width, width),
        "w_head": (width, classes),
    }
    return {k: (0.3 * torch.randn(s, generator=generator)).to(dtype) for k, s in shapes.items()}


class FiveTensorModel:
    def __init__(self, path, metadata=None, **shape):
        self.path, self.tensors = path, five_tensors(**shape)
        save_file(self.tensors, path, {"num_heads": "2"} if metadata is None else metadata)

    def __fspath__(self):
        return str(self.path)

    def balanced(self, metadata=None):
        """A random head gives most pictures one class. This one ignores what they share."""
        pictures = map(smooth_picture, range(40))
        mean = np.mean([r.embedding for r in Classifier(self, compile=False).embed(pictures)], 0)
        head = self.tensors["w_head"].numpy()
        head -= np.outer(mean, mean @ head) / (mean @ mean)
        save_file(self.tensors, self.path, {"num_heads": "2"} | (metadata or {}))
        return self

    def expected(self, path, size=(16, 16), mode="RGB"):
        """Logits by the defaults: a bilinear stretch to values in [0, 1]."""
        with Image.open(path) as image:
            resized = image.convert(mode).resize(size[::-1], Image.Resampling.BILINEAR)
        return self.on_pixels(np.asarray(resized) / 255)

    def on_pixels(self, pixels):
        return reference_logits(np.atleast_3d(pixels).transpose(2, 0, 1)[None], self.tensors, 2)[0]


def noise_picture(seed=0, height=24, width=32):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def smooth_picture(seed=0, height=48, width=64):
    return noise_picture(seed, 4, 5).resize((width, height), Image.Resampling.BICUBIC)


def write_pictures(folder, count, make=noise_picture):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{index:05}.png" for index in range(count)]
    for index, path in enumerate(paths):
        make(index).save(path)
    return list(map(str, paths))


def write_classes(folder, names=("red", "green", "blue"), count=12, seed=0):
    """Class folders of noise, each class brighter in a channel of its own."""
    for index, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = np.asarray(noise_picture([seed, index, number], 16, 16)) // 3
            pixels[..., index % 3] += 150
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def lossy_file(source, path, stages, agreement=0.9, narrowing_price=1e3):
    """An optimised model with those stages, without the search."""
    model = Classifier(source).model
    size, floats = model.spec.preprocessing.size, packed(model.checkpoint.read_tensors())
    pixels = np.stack([np.asarray(smooth_picture(seed, *size)) for seed in range(24)])
    narrows = any(stage.narrowed for stage in stages)
    calibration = Calibration(floats, pixels, Watcher(model.spec, False, SILENT), narrows)
    stored = calibration.int8([]) | calibration.narrow([1.0] * 99, narrowing_price, [])
    stages = [replace(s, form=s.form or Form(), cost=(n + 1) / 8) for n, s in enumerate(stages)]
    spec = replace(model.spec, stages=tuple(stages), promise=Promise(agreement))
    save_native(path, spec, floats | stored, model.checkpoint.text)
    return path


def close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def json_lines(content):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in content.splitlines()]


def csv_rows(content):
    return list(csv.DictReader(io.StringIO(content.decode(errors="surrogateescape"), newline="")))


def read_records(path):
    return (csv_rows if path.suffix == ".csv" else json_lines)(path.read_bytes())


@dataclass
class Run:
    code: int
    out: bytes
    err: str

    @property
    def records(self):
        return json_lines(self.out)

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def ok(self):
        assert self.code == 0, self.err
        return self

    def refused(self, *words):
        assert (self.code, self.out) == (2, b""), self.err
        assert "Traceback" not in self.err
        for word in words:
            assert str(word) in self.err


def as_arguments(arguments):
    return [a.__fspath__() if hasattr(a, "__fspath__") else str(a) for a in arguments]


class Cli:
    """Runs the program in this process, which is much quicker than starting one."""

    def __init__(self, capture, monkeypatch):
        self.capture, self.monkeypatch = capture, monkeypatch

    def __call__(self, *arguments, stdin=b""):
        self.capture.readouterr()
        self.monkeypatch.setattr(sys, "argv", ["vitcli", *as_arguments(arguments)])
        self.monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        handlers = {number: signal.getsignal(number) for number in STOPS}
        with pytest.raises(SystemExit) as stop:
            main()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        out, err = self.capture.readouterr()
        return Run(stop.value.code, out, err.decode())


def run_process(*arguments, command=VITCLI, **options):
    line = [*command, *as_arguments(arguments)]
    done = subprocess.run(line, capture_output=True, timeout=240, check=False, **options)
    return Run(done.returncode, done.stdout, done.stderr.decode())


def start_process(*arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*VITCLI, *as_arguments(arguments)], **pipes | options)


def randomise(module, seed=0):
    """Fresh norms, biases and LayerScale are 1 or 0, which would hide mistakes in them."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            is_gain = parameter.dim() == 1 and not name.endswith("bias")
            spread = parameter[0].numel() ** -0.5 if parameter.dim() in (2, 4) else 0.3
            parameter.copy_(noise * spread + is_gain)
    return module.eval()


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
