"""Timing whole processes side by side, and the inputs that they are timed on."""

import hashlib
import json
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

HERE = Path(__file__).resolve().parent
WORK = HERE / "work"
VITCLI = [sys.executable, "-m", "vitcli"]
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "VITCLI_CACHE_DIR": str(WORK / "cache")}
# A process starts with its parent's peak memory on record, so a small parent starts and times it.
LAUNCHER = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
open(sys.argv[1], "w").write(f"{time.perf_counter() - started} {usage.ru_maxrss}")
sys.exit(os.waitstatus_to_exitcode(status))
"""


def peer(*arguments, python=sys.executable):
    return [python, HERE / "peers.py", *arguments]


@dataclass
class Timing:
    seconds: float
    megabytes: float
    output: Path
    notes: str = ""

    def vectors(self):
        records = map(json.loads, self.output.read_bytes().splitlines())
        return np.array([record.get("logits") or record["embedding"] for record in records])


def timed(command):
    WORK.mkdir(exist_ok=True)
    output = WORK / "output" / f"{time.time_ns()}.out"
    output.parent.mkdir(exist_ok=True)
    with output.open("wb") as stdout, tempfile.NamedTemporaryFile() as note:
        line = [sys.executable, "-S", "-c", LAUNCHER, note.name, *map(str, command)]
        done = subprocess.run(line, stdout=stdout, stderr=subprocess.PIPE, text=True, check=False)
        if done.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
        seconds, peak = map(float, note.read().split())
    return Timing(
        seconds, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024), output, done.stderr
    )


def _name_for(*parts):
    """A model that is trained again keeps its path, so its time counts too."""
    models = [part for part in parts if isinstance(part, Path) and part.suffix == ".safetensors"]
    parts = *parts, *(model.stat().st_mtime_ns for model in models)
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:12]


def remembered(command):
    """A reference run on a folder, which is made once. Delete work/references to time it again."""
    files = sorted(path.resolve() for path in command[-1].iterdir())
    output = WORK / "references" / _name_for(*command[1:], *files)
    if not output.exists():
        output.parent.mkdir(exist_ok=True)
        run = timed(command)
        output.with_suffix(".seconds").write_text(str(run.seconds))
        run.output.rename(output)
    return Timing(float(output.with_suffix(".seconds").read_text()), 0, output)


def optimised_file(model, tuning, *flags):
    """Made again whenever the optimiser, or what it measures with, has changed."""
    package = HERE.parent / "vitcli"
    code = sorted(
        p for part in ("optimize", "engines", "model") for p in package.glob(f"{part}/*.py")
    )
    path = (
        WORK / f"fast-{_name_for(model, *tuning, *flags, *map(Path.read_text, code))}.safetensors"
    )
    if not path.exists():
        run = timed(
            [*VITCLI, "optimize", linked("tuning", tuning), "-w", model, "-o", path, *flags]
        )
        report = f"optimize {model}: {run.seconds:.0f} s, {run.megabytes:.0f} MB"
        print(report, run.output.read_text(), sep="\n", file=sys.stderr, flush=True)
    return path


def compare(title, commands, inputs, rounds=1, reference=None, warm_with=None):
    """Run each command on `inputs`, in turns, and print each one's speed as a ratio to the first's.

    Commands are lists that end where the input goes. Returns the rows, by name.
    """
    from vitcli.vectors import unit_length  # not at the top: timed peers import this file

    count = len(list(inputs.iterdir())) if inputs.is_dir() else 1
    for command in commands.values():  # fills the compile caches and the page cache
        timed(
            [
                *command,
                warm_with or (linked("few", sorted(inputs.iterdir())[:3]) if count > 1 else inputs),
            ]
        )
    runs = [
        {name: timed([*command, inputs]) for name, command in commands.items()}
        for _ in range(rounds)
    ]
    seconds = {name: statistics.median(run[name].seconds for run in runs) for name in commands}
    first, rows = next(iter(commands)), {}
    is_given = isinstance(reference, np.ndarray)
    exact = reference if is_given else runs[0][reference or first].vectors()
    print(f"\n### {title}: {count} pictures, median of {rounds}\n")
    print(
        f"| | seconds | img/s | {first} is | peak MB | agreement | largest difference |\n"
        f"|---|{'---:|' * 6}"
    )
    for name in commands:
        vectors, megabytes = runs[0][name].vectors(), max(run[name].megabytes for run in runs)
        if "embed" in commands[first]:
            agreement = (unit_length(vectors) * unit_length(exact)).sum(1).mean()
        else:
            agreement = (vectors.argmax(1) == exact.argmax(1)).mean()
        rows[name] = {"rate": count / seconds[name], "agreement": agreement}
        print(
            f"| {name} | {seconds[name]:.2f} | {count / seconds[name]:.1f} "
            f"| {seconds[name] / seconds[first]:.2f}x | {megabytes:.0f} | {agreement:.1%} "
            f"| {np.abs(vectors - exact).max():.1e} |",
            flush=True,
        )
    print(runs[0][first].notes)
    return rows


def linked(name, paths):
    """A folder of links to exactly those files."""
    folder = WORK / name
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.iterdir():
        old.unlink()
    for index, path in enumerate(paths):
        (folder / f"{index:06}{path.suffix}").symlink_to(path.resolve())
    return folder


def twelve_megapixels(paths):
    """Photos enlarged to 4000x3000, with grain so that they weigh what a camera's files do."""
    folder, chance = WORK / f"12mp-{len(paths)}", np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    grain = chance.normal(0, 4, (3000, 4000, 1)).astype(np.int16)
    for path in paths:
        if not (folder / path.name).exists():
            large = np.asarray(Image.open(path).convert("RGB").resize((4000, 3000))) + grain
            Image.fromarray(large.clip(0, 255).astype(np.uint8)).save(
                folder / path.name, quality=90
            )
    return folder


def mirrored(paths):
    (folder := WORK / "mirrored").mkdir(parents=True, exist_ok=True)
    for path in paths:
        Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(
            folder / path.name, quality=80
        )
    return [folder / path.name for path in paths]


def display_p3():
    """sRGB's profile with Display P3's primaries, as adapted to D50."""
    from PIL import ImageCms

    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.2920, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, values in primaries.items():
        (start,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(65536 * value) for value in values))
    return bytes(profile)


def as_phones_save(paths, suffix):
    """In Display P3: a JPEG with EXIF orientation 6, or a HEIC with a thumbnail of 320 pixels."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    (folder := WORK / "phone").mkdir(exist_ok=True)
    exif, copies = Image.Exif(), [folder / path.with_suffix(suffix).name for path in paths]
    exif[0x0112] = 6
    as_heic = {"quality": 50, "thumbnails": [320], "enc_params": {"preset": "ultrafast"}}
    options = as_heic if suffix == ".heic" else {"quality": 90, "exif": exif}
    for path, copy in zip(paths, copies, strict=True):
        if not copy.exists():
            Image.open(path).save(copy, icc_profile=display_p3(), **options)
    return copies


def tiny_files(count, per_folder=1000):
    """A tree of 32x32 PNGs: hard links to a thousand different ones."""
    folder, chance = WORK / f"tiny-{count}", np.random.default_rng(0)
    if not folder.exists():
        originals = []
        for index in range(count):
            path = (
                folder
                / (f"{index // per_folder:04}" if count > per_folder else "")
                / f"{index:07}.png"
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            if index < 1000:
                Image.fromarray(chance.integers(0, 256, (32, 32, 3), np.uint8)).save(path)
                originals.append(path)
            else:
                path.hardlink_to(originals[index % 1000])
    return folder


def five_tensor_file(width, depth, side, patch, heads):
    from safetensors.numpy import save_file

    path, chance = WORK / f"five-{width}-{depth}.safetensors", np.random.default_rng(0)
    shapes = {
        "w_proj": (3 * patch**2, width),
        "cls_token": (width,),
        "pos_embed": ((side // patch) ** 2 + 1, width),
        "blocks_weights": (depth, 6, width, width),
        "w_head": (width, 10),
    }
    WORK.mkdir(exist_ok=True)
    tensors = {k: chance.normal(0, width**-0.5, shape).astype("f4") for k, shape in shapes.items()}
    save_file(tensors, path, {"num_heads": str(heads)})
    return path
