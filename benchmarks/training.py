"""Training beside transformers, scikit-learn and cleanlab: training.py DATA PHOTOS [CASE...].

DATA holds train/ and test/ class folders. PHOTOS holds pictures of other things.
"""

import csv
import json
import os
import random
import shutil
import subprocess
import sys
import time
from itertools import groupby, product
from pathlib import Path

import numpy as np
from harness import VITCLI, WORK, linked, timed

BACKBONE = "facebook/dinov2-small"
SMALL_BACKBONE = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
LEFT_OUT_EVERY, SPEED_ROUNDS = 4, 3
WRONG_SHARE, READ_SHARE = 0.05, 0.075
MODEL = WORK / "trained.safetensors"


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


def transformers_loop(train, validation):
    """Two epochs of the last two blocks, the final norm and a head."""
    import torch
    from stock_models import load_source

    network, load, _ = load_source(BACKBONE)
    classes = sorted(folder.name for folder in train.iterdir())
    inner = network.requires_grad_(False).network
    head = torch.nn.Linear(2 * inner.config.hidden_size, len(classes))
    trained = torch.nn.ModuleList([*inner.encoder.layer[-2:], inner.layernorm, head])
    optimiser = torch.optim.AdamW(trained.requires_grad_().parameters(), 5e-5)

    def losses(folder):
        def collate(paths):
            targets = [classes.index(path.parent.name) for path in paths]
            return torch.stack(list(map(load, paths))), torch.tensor(targets)

        paths = sorted(folder.glob("*/*"))
        for pixels, targets in torch.utils.data.DataLoader(paths, 16, True, collate_fn=collate):
            yield torch.nn.functional.cross_entropy(head(network(pixels)), targets)

    for epoch in (1, 2):
        for loss in losses(train):
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        with torch.no_grad():
            print(f"Epoch {epoch}: {sum(losses(validation))}", file=sys.stderr, flush=True)


def as_peer(function, *folders):
    return [sys.executable, __file__, function.__name__, *folders]


def train_on(data, *flags):
    return [*VITCLI, "train", data, "-w", BACKBONE, "-o", MODEL, "--overwrite", *flags]


def picture_links(name, labelled):
    shutil.rmtree(root := WORK / name, ignore_errors=True)
    for number, (path, label) in enumerate(labelled):
        (root / label).mkdir(parents=True, exist_ok=True)
        (root / label / f"{number}{path.suffix}").symlink_to(path.resolve())
    return root


def labelled_in(folder):
    return [(path, path.parent.name) for path in sorted(folder.glob("*/*"))]


def classified(folder):
    run = timed([*VITCLI, "classify", folder, "-w", MODEL, "--top-k", 1, "--reject-unknown"])
    return list(map(json.loads, run.output.read_text().splitlines()))


def memory(data, photos):
    classes = sorted((data / "train").iterdir())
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


def speed(data, photos):
    train = train_on(picture_links("train", labelled_in(data / "train")))
    rounds = []
    for _ in range(SPEED_ROUNDS):
        shutil.rmtree(WORK / "cache", ignore_errors=True)
        rounds.append([timed(as_peer(scikit_learn, data / "train")), timed(train), timed(train)])
        print(*(f"{run.seconds:.1f} s" for run in rounds[-1]), file=sys.stderr, flush=True)
    seconds = np.median([[run.seconds for run in runs] for runs in rounds], 0)
    titles = "transformers and scikit-learn", "vitcli, empty cache", "vitcli, cached features"
    for title, time_taken, run in zip(titles, seconds, rounds[0], strict=True):
        print(
            f"{title}: {time_taken:.1f} s, {seconds[0] / time_taken:.2f}x, {run.megabytes:.0f} MB"
        )


def epoch(data, photos):
    """The second one, with its validation, from the times at which each process reports."""
    pictures = labelled_in(data / "train")
    train, val = picture_links("part", pictures[::8]), picture_links("val", pictures[1::32])
    ours = train_on(train, "--val", val, "--unfreeze", 2, "--epochs", 2)
    for title, command in (("vitcli", ours), ("peer", as_peer(transformers_loop, train, val))):
        with subprocess.Popen(
            list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            first, second = [time.perf_counter() for line in process.stderr if "Epoch " in line]
        print(f"{title}: {second - first:.2f} s for {len(pictures[::8])} pictures", flush=True)


def accuracy(data, photos):
    pictures = labelled_in(data / "train")
    classes = [list(group) for _, group in groupby(pictures, lambda pair: pair[1])]
    ten = [pair for group in classes for pair in random.Random(0).sample(group, 10)]
    print("| Trained on | Reported | Top-1 | Mean score | Unknown |\n| --- |" + " ---: |" * 4)
    for title, labelled, flags in (
        ("All pictures", pictures, []),
        ("All, with `--size 224`", pictures, ["--size", 224]),
        ("Ten of each class", ten, []),
    ):
        run = timed(train_on(picture_links("train", labelled), "--format", "json", *flags))
        report = json.loads(run.output.read_text())
        records = classified(data / "test")
        right = [r["top"][0]["label"] == Path(r["path"]).parent.name for r in records]
        scores, marks = [r["top"][0]["score"] for r in records], [r["unknown"] for r in records]
        least, most = report["accuracy_interval"]
        print(
            f"| {title} | {report['accuracy']:.1%} ({100 * least:.1f} to {100 * most:.1f}) "
            f"| {np.mean(right):.1%} | {np.mean(scores):.1%} | {np.mean(marks):.1%} |",
            flush=True,
        )


def unknowns(data, photos):
    left_out = sorted(folder.name for folder in (data / "train").iterdir())[::LEFT_OUT_EVERY]
    known = [pair for pair in labelled_in(data / "train") if pair[1] not in left_out]
    timed(train_on(picture_links("train", known)))
    tests = labelled_in(data / "test")
    for title, paths in (
        ("known classes", [path for path, label in tests if label not in left_out]),
        (f"{len(left_out)} classes left out", [path for path, label in tests if label in left_out]),
        ("other photos", sorted(photos.iterdir())[::10]),
    ):
        marks = [record["unknown"] for record in classified(linked("photos", paths))]
        print(f"Marked unknown, {title}: {np.mean(marks):.1%} of {len(marks)}", flush=True)


def suspects(data, photos):
    """cleanlab ranks scikit-learn's out-of-fold scores, on the features that vitcli trained on."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    from vitcli import Classifier

    paths, names = zip(*labelled_in(data / "train"), strict=True)
    classes, labels = np.unique(names, return_inverse=True)
    chance, read = np.random.default_rng(0), int(READ_SHARE * len(paths))
    wrong = chance.choice(len(paths), round(WRONG_SHARE * len(paths)), replace=False)
    labels[wrong] = (labels[wrong] + chance.integers(1, len(classes), len(wrong))) % len(classes)
    timed(train_on(picture_links("train", zip(paths, classes[labels], strict=True))))
    with MODEL.with_suffix(".suspects.csv").open() as file:
        ours = [int(Path(row["path"]).stem) for row in csv.DictReader(file)]
    features = np.stack([r.embedding for r in Classifier(MODEL, dtype="bfloat16").embed(paths)])
    head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    scores = cross_val_predict(head, features, labels, method="predict_proba")
    theirs = get_label_quality_scores(labels, scores).argsort()
    for title, order in (("vitcli", ours), ("cleanlab", theirs)):
        print(f"{title}: {np.isin(wrong, order[:read]).sum()} of {len(wrong)} in the first {read}")


if __name__ == "__main__":
    peers = {function.__name__: function for function in (scikit_learn, transformers_loop)}
    cases = {case.__name__: case for case in (speed, epoch, accuracy, unknowns, suspects, memory)}
    if sys.argv[1] in peers:
        peers[sys.argv[1]](*map(Path, sys.argv[2:]))
    else:
        for name in sys.argv[3:] or cases:
            cases[name](*map(Path, sys.argv[1:3]))
