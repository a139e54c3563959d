"""vitcli beside its peers on a CPU: run.py CASE... --photos FOLDER. See docs/benchmarks.md."""

import argparse
import compileall
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from harness import (
    HERE,
    VITCLI,
    WORK,
    as_phones_save,
    compare,
    five_tensor_file,
    linked,
    mirrored,
    optimised_file,
    peer,
    remembered,
    timed,
    tiny_files,
    twelve_megapixels,
)

BASE = "google/vit-base-patch16-224"
DINO, SIGLIP = "facebook/dinov2-small", "google/siglip-base-patch16-224"
TINY, SMALL = (f"timm/vit_{size}_patch16_224.augreg_in21k_ft_in1k" for size in ("tiny", "small"))


def classify(model, *flags):
    return [*VITCLI, "classify", "-w", model, *flags]


def python_for(model):
    return options.timm_python if model.startswith("timm/") else sys.executable


def exported(form, model=BASE, *more):
    path = WORK / model.split("/")[1] / form
    if not path.exists():
        timed([python_for(model), HERE / "exporting.py", form, model, path.parent, *more])
    return path


def exact():
    commands = {
        "vitcli": classify(BASE),
        "vitcli from Python": peer("vitcli", BASE),
        "OpenVINO": peer("openvino", exported("model.xml")),
        "ONNX Runtime": peer("onnxruntime", exported("model.onnx")),
        "transformers pipeline": peer("pipeline", BASE),
    }
    folder = linked("photos", judged[:200])
    compare("ViT-B/16, float32", commands, folder, options.rounds, "transformers pipeline")


def start_up():
    from vitcli.checkpoints.locating import locate

    commands = {
        "vitcli": classify(BASE),
        "vitcli, local folder": classify(locate(BASE).parent),
        "vitcli from Python": peer("vitcli", BASE),
        "OpenVINO": peer("openvino", exported("model.xml")),
    }
    for _ in range(2):  # a new cache entry is hashed again until its timestamps have settled
        timed([*commands["vitcli"], judged[0]])
        time.sleep(2)
    compare("ViT-B/16, one picture", commands, judged[0], 9)
    pair = [*VITCLI, "--help"], [sys.executable, "-c", "import typer, rich"]
    runs = [[timed(command).seconds for command in pair] for _ in range(15)]
    ours, floor = map(statistics.median, zip(*runs, strict=True))
    print(f"\n--help: {ours:.3f} s, {ours / floor:.2f}x importing typer and rich")


def five_tensor():
    tiny, wide = five_tensor_file(64, 2, 32, 4, 4), five_tensor_file(384, 12, 224, 16, 6)
    for title, model, inputs in (
        ("D = 64, L = 2, photos", tiny, linked("all-photos", photos)),
        ("D = 64, L = 2, 32x32 PNGs", tiny, tiny_files(20_000, 20_000)),
        ("D = 384, L = 12, photos", wide, linked("photos", judged[:400])),
    ):
        commands = {"vitcli": classify(model), "plain torch": peer("plain-torch", model)}
        compare(title, commands, inputs, options.rounds)


def families():
    for model, verb, count in (
        (TINY, "classify", 500),
        (SMALL, "classify", 300),
        (DINO, "embed", 200),
        (SIGLIP, "embed", 100),
    ):
        commands = {
            "vitcli": [*VITCLI, verb, "-w", model],
            "OpenVINO": peer("openvino", exported("model.xml", model)),
            "source library": peer("source", model, python=python_for(model)),
        }
        compare(model, commands, linked("photos", judged[:count]), options.rounds, "source library")


def fast(model=BASE, *flags):
    return optimised_file(model, tuning, *flags)


def int8_peers():
    exported("model.xml"), exported("model.onnx")
    nncf = exported("int8.xml", BASE, linked("tuning", tuning))
    return {
        "OpenVINO + NNCF int8": peer("openvino-default", nncf),
        "ONNX Runtime int8": peer("onnxruntime", exported("int8.onnx")),
    }


def fastest_int8_peer(paths):
    """Which one that is depends on the CPU, and on how much of the time goes to decoding."""
    peers = int8_peers()
    rows = compare("Choosing the peer", peers, linked("photos", paths))
    name = max(rows, key=lambda name: rows[name]["rate"])
    return {name: peers[name]}


def optimised():
    """The judged photos and their mirror images, three times over."""
    commands = {"vitcli optimize": classify(fast()), **fastest_int8_peer(judged[:150])}
    distinct = [*judged, *mirrored(judged)]
    exact = remembered([*classify(BASE), linked("photos", distinct)]).vectors()
    compare(
        "ViT-B/16, lossy",
        commands,
        linked("many", distinct * 3),
        options.rounds,
        np.tile(exact, (3, 1)),
    )


def all_peers():
    from vitcli.engines.compiling import has_arithmetic
    from vitcli.spec import Precision

    commands = {"vitcli optimize": classify(fast()), "vitcli": classify(BASE), **int8_peers()}
    if has_arithmetic(Precision.BFLOAT16):
        commands["vitcli --dtype bfloat16"] = classify(BASE, "--dtype", "bfloat16")
        commands["OpenVINO bfloat16"] = peer("openvino-bf16", exported("model.xml"))
    rows = compare("ViT-B/16, lossy", commands, linked("photos", judged), options.rounds, "vitcli")
    (WORK / "points.json").write_text(json.dumps(rows))


def large_photos():
    large = twelve_megapixels(judged[:100])
    commands = {"vitcli optimize": classify(fast()), **fastest_int8_peer(sorted(large.iterdir()))}
    exact = remembered([*classify(BASE), large]).vectors()
    many = linked("many", sorted(large.iterdir()) * 30)
    compare("ViT-B/16, 12 megapixels", commands, many, options.rounds, np.tile(exact, (30, 1)))


def phone_photos():
    """Each form of the same pictures, against exact decoding of the plain JPEGs."""
    large = sorted(twelve_megapixels(judged[:100]).iterdir())
    plain, heic, answers = large[:40], as_phones_save(large[::2], ".heic"), {}
    turned = as_phones_save(plain, ".jpg")
    timed(classify(TINY, plain[0]))
    runs = {
        "sRGB JPEG": (plain * 4, []),
        "Display P3 JPEG, turned": (turned * 4, []),
        "HEIC": (heic, []),
        "HEIC, --fast-decode": (heic * 4, ["--fast-decode"]),
    }
    for name, (paths, flags) in runs.items():
        run = timed(classify(TINY, linked("photos", paths), *flags))
        print(f"{name}: {len(paths) / run.seconds:.1f} img/s", flush=True)
        answers[name] = run.vectors()[: len(heic)].argmax(1)
    same = answers["HEIC"] == answers["HEIC, --fast-decode"]
    print(f"HEIC thumbnails keep the top class of {same.mean():.1%} of {len(same)} pictures")


def new_words():
    from vitcli.checkpoints.imagenet import imagenet_classes

    names, runs = [name.split(",")[0] for name in imagenet_classes().values()], []
    for start in (0, 200):  # the first round warms both up
        listed = WORK / "classes.txt"
        listed.write_text(
            "\n".join(f"{name} {time.time_ns() % 999}" for name in names[start : start + 200])
        )
        commands = classify(SIGLIP, "--classes", listed), peer("words", listed)
        runs = [timed([*command, judged[0]]) for command in commands]
    ours, theirs = runs
    print(
        f"200 new classes: {ours.seconds:.1f} s, transformers {theirs.seconds:.1f} s, "
        f"largest difference {np.abs(ours.vectors() - theirs.vectors()).max():.1e}"
    )


def optimised_families():
    for model, verb, count in (
        (SMALL, "classify", 500),
        (DINO, "embed", 200),
        (SIGLIP, "embed", 100),
    ):
        commands = {
            "vitcli optimize": [*VITCLI, verb, "-w", fast(model)],
            "OpenVINO": peer("openvino", exported("model.xml", model)),
        }
        compare(model, commands, linked("photos", judged[:count]), options.rounds, "OpenVINO")


def scale():
    command = classify(five_tensor_file(64, 2, 32, 4, 4), "--top-k", 1)
    timed([*command, tiny_files(5000)])
    print("\n| 32x32 PNGs | img/s | peak MB | first record after |\n|---:|---:|---:|---:|")
    for count in (5000, 50_000, 1_000_000):
        line = list(map(str, [*command, "--quiet", tiny_files(count)]))
        run, started = timed(line), time.perf_counter()
        with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            first = time.perf_counter() - started
            process.kill()
        print(
            f"| {count:,} | {count / run.seconds:.0f} | {run.megabytes:.0f} | {first:.2f} s |",
            flush=True,
        )


def ray():
    """The cost of a picture once started is the slope between a short run and a long one."""
    slopes, few, many = {}, linked("few", photos[:100]), linked("many", photos * 2)
    timed(classify(TINY, few))
    for name, flags in (("one process", []), ("--ray local", ["--ray", "local"])):
        short, long = (timed(classify(TINY, folder, *flags)).seconds for folder in (few, many))
        slopes[name] = (long - short) / (2 * len(photos) - 100)
        print(f"{name}: {1 / slopes[name]:.1f} img/s, {short - 100 * slopes[name]:.1f} s to start")
    print(f"Overhead once started: {slopes['--ray local'] / slopes['one process'] - 1:.1%}")


def explain():
    from vitcli import Classifier
    from vitcli.explain import Explainer

    classifier = Classifier(BASE)
    explainer, chance, drops = Explainer(classifier), np.random.default_rng(0), []
    for explanation in map(explainer.explain, judged[::12]):
        hot = explanation.heat > np.quantile(explanation.heat, 0.8)
        masks = np.stack([hot, chance.permutation(hot.ravel()).reshape(hot.shape)])
        hidden = np.where(masks.repeat(16, 1).repeat(16, 2)[..., None], 128, explanation.pixels)
        logits = classifier.model.engine.run(hidden.astype(np.uint8)).logits
        drops.append(explanation.target.logit - logits[:, explanation.target.index])
    by_heat, by_chance = np.transpose(drops)
    print(
        f"\nGreying a fifth of the patches of {len(drops)} pictures lowers the logit by "
        f"{by_heat.mean():.2f} (hottest) and {by_chance.mean():.2f} (random); the hottest lower "
        f"it more on {(by_heat > by_chance).mean():.0%}."
    )


CASES = [
    exact,
    start_up,
    five_tensor,
    families,
    optimised,
    all_peers,
    large_photos,
    phone_photos,
    new_words,
    optimised_families,
    scale,
    ray,
    explain,
]

if __name__ == "__main__":
    names = {case.__name__.replace("_", "-"): case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=[*names, "all"])
    parser.add_argument("--photos", type=Path, required=True, help="about 1,000 JPEG photographs")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--timm-python", default=HERE.parent / ".venv-timm/bin/python")
    options = parser.parse_args()
    compileall.compile_dir(HERE.parent / "vitcli", quiet=1)  # as pip has done for the peers
    photos = sorted(options.photos.glob("*.jpg"))
    # Calibration and search see one half; speed and agreement are judged on the other.
    tuning, judged = photos[::2], photos[1::2]
    for name in names if "all" in options.cases else options.cases:
        names[name]()
        shutil.rmtree(WORK / "output", ignore_errors=True)
