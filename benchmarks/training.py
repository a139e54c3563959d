"""Training beside transformers and scikit-learn: training.py DATA PHOTOS.

DATA holds train/ and test/ class folders. PHOTOS holds pictures of other things.
"""

import json
import os
import shutil
import sys
from itertools import product
from pathlib import Path

import numpy as np
from harness import VITCLI, WORK, linked, timed

BACKBONE = "facebook/dinov2-small"
SMALL_BACKBONE = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
LEFT_OUT_EVERY = 4


def scikit_learn(train):
    from peers import torch_loop
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from stock_models import load_source

    paths = sorted(train.glob("*/*"))
    features = np.array(list(torch_loop(*load_source(BACKBONE)[:2], paths, 8)))
    head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    head.fit(features, [path.parent.name for path in paths])


def class_links(name, folders):
    shutil.rmtree(root := WORK / name, ignore_errors=True)
    root.mkdir(parents=True)
    for folder in folders:
        (root / folder.name).symlink_to(folder.resolve())
    return root


def memory_at_ten_times(classes):
    for copies in (1, 1, 10):  # the first run compiles
        shutil.rmtree(root := WORK / "copies", ignore_errors=True)
        for folder in classes:
            (root / folder.name).mkdir(parents=True)
            for path, copy in product(folder.iterdir(), range(copies)):
                # Bytes after a picture's end make each copy a new file to the feature cache.
                content = path.read_bytes() + os.urandom(8)
                (root / folder.name / f"{copy}-{path.name}").write_bytes(content)
        run = timed([*VITCLI, "train", root, "-w", SMALL_BACKBONE, "-o", root / "m.safetensors"])
        print(f"{copies}x the data: {run.seconds:.0f} s, {run.megabytes:.0f} MB", flush=True)


def main(data, photos):
    classes, model = sorted((data / "train").iterdir()), WORK / "trained.safetensors"
    train = [
        *VITCLI,
        "train",
        class_links("train", classes),
        "-w",
        BACKBONE,
        "-o",
        model,
        "--overwrite",
    ]
    shutil.rmtree(WORK / "cache", ignore_errors=True)
    cold, warm = timed(train), timed(train)
    theirs = timed([sys.executable, __file__, data / "train"])
    print(f"transformers and scikit-learn: {theirs.seconds:.1f} s, {theirs.megabytes:.0f} MB")
    print(f"vitcli, empty cache: {cold.seconds:.1f} s, {cold.seconds / theirs.seconds:.2f} of that")
    print(f"vitcli, cached features: {warm.seconds:.1f} s, {warm.megabytes:.0f} MB")
    scores = json.loads(timed([*VITCLI, "eval", data / "test", "-w", model]).output.read_text())
    print(f"Top-1 on test: {scores['top1']:.2%}", flush=True)

    left_out = classes[::LEFT_OUT_EVERY]
    class_links("train", [folder for folder in classes if folder not in left_out])
    timed(train)
    tests = {folder: sorted((data / "test" / folder.name).iterdir()) for folder in classes}
    for title, paths in (
        ("known classes", [p for f in classes if f not in left_out for p in tests[f]][::2]),
        (f"{len(left_out)} classes left out", [p for f in left_out for p in tests[f]]),
        ("other photos", sorted(photos.iterdir())[::4]),
    ):
        run = timed([*VITCLI, "classify", linked("photos", paths), "-w", model, "--reject-unknown"])
        marks = [json.loads(line)["unknown"] for line in run.output.read_text().splitlines()]
        print(f"Marked unknown, {title}: {np.mean(marks):.1%} of {len(marks)}", flush=True)
    memory_at_ten_times(classes)


if __name__ == "__main__":
    folders = list(map(Path, sys.argv[1:]))
    main(*folders) if len(folders) == 2 else scikit_learn(*folders)
