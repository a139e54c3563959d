"""Optimised models on pictures unlike their tuning pictures: promise.py PHOTOS FRUIT [ROW...].

A ROW such as "ViT-B:digits" names a model and what it is tuned on; the default is all of them.
FRUIT holds train/ and test/ class folders. No picture is both tuned on and run on.
"""

import random
import sys
from itertools import product
from pathlib import Path

import numpy as np
from harness import VITCLI, WORK, linked, optimised_file, remembered, timed
from PIL import Image

RUN_ON = 400
WORDS = ["an animal", "food", "a vehicle", "a building", "something written"]


def digits():
    from sklearn.datasets import load_digits

    (folder := WORK / "digits").mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(load_digits().images):
        picture = Image.fromarray(np.uint8(255 - pixels * 255 / 16))
        picture.resize((224, 224), Image.Resampling.BICUBIC).save(folder / f"{index:04}.png")
    return sorted(folder.iterdir())


def halves(paths):
    """Every second picture tunes. Those that are run on stay in order, class after class."""
    return paths[::2], sorted(random.Random(0).sample(paths[1::2], RUN_ON))


def trained(fruit):
    if not (path := WORK / "fruit.safetensors").exists():
        backbone = "-w", "facebook/dinov2-small", "--size", 224
        timed([*VITCLI, "train", fruit / "train", *backbone, "-o", path])
    return path


def main(photos, fruit, chosen):
    sets = {
        "ImageNet": halves(sorted(photos.glob("*.jpg"))),
        "fruit train": halves(sorted(fruit.glob("train/*/*"))),
        "fruit test": halves(sorted(fruit.glob("test/*/*"))),
        "digits": halves(digits()),
    }
    in_words = [part for word in WORDS for part in ("--class", word)]
    models = {
        "ViT-B": (lambda: "google/vit-base-patch16-224", []),
        "DINOv2-S": (lambda: trained(fruit), []),
        "SigLIP": (lambda: "google/siglip-base-patch16-224", in_words),
    }
    runs = {title: run for title, (_, run) in sets.items()}
    runs["in turn"] = [path for run in runs.values() for path in run[:: len(sets)]]
    print(f"| Model | Tuned on | {' | '.join(runs)} |\n| --- | --- |{' ---: |' * len(runs)}")
    folders = {title: linked(f"run {title}", run) for title, run in runs.items()}
    few = linked("few", sets["ImageNet"][0][:2])
    for name, tuned_on in [row.split(":") for row in chosen] or product(models, sets):
        source, flags = models[name][0](), models[name][1]
        path, cells = optimised_file(source, sets[tuned_on][0]), []
        exact, fast = ([*VITCLI, "classify", "-w", weights, *flags] for weights in (source, path))
        timed([*exact, sets["ImageNet"][0][0]])
        timed([*fast, few])
        for title, folder in folders.items():
            run, truth = timed([*fast, folder]), remembered([*exact, folder])
            same = run.vectors().argmax(1) == truth.vectors().argmax(1)
            cells.append(f"{same.mean():.1%}, {truth.seconds / run.seconds:.1f}x")
            print(title, cells[-1], run.notes.strip(), file=sys.stderr)
        print(f"exact: {len(same) / truth.seconds:.1f} img/s", file=sys.stderr)
        print(f"| {name} | {tuned_on} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
