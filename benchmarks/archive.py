"""The photo archive's figures.

archive.py words IMAGENET [MODEL...]   how well classes in words are told from everything else
archive.py runs PICTURES               the first and the repeated run, beside plain transformers
archive.py search COUNT                a repeated search of an index of that many pictures

IMAGENET has one photo of each ImageNet-1k class, in the order of the classes.
"""

import io
import os
import sys
import time
from itertools import filterfalse
from pathlib import Path

import numpy as np
from harness import VITCLI, WORK, timed
from PIL import Image

SIGLIP = "google/siglip-base-patch16-224"
JOB = ["a dog", "food", "a boat"]
PICTURES_PER_FOLDER = 1000
BROAD = 10
# Model-written: the ImageNet classes that count as each class. The first ten of a set are broad.
TUNING = {
    "a bird": "7-24 80-100 127-146",
    "a vehicle": (
        "407 408 436 444 466 468 511 547 555 561 565 569 573 575 586 595 603 609 612 627 654 "
        "656 660 661 665 670 671 675 690 705 717 734 751 757 779 802 803 817 820 829 847 864 "
        "866 867 870 874 880 "
    ),
    "a reptile": "33-50 52-68",
    "a musical instrument": (
        "401 402 420 432 486 494 513 541 546 558 566 577 579 593 594 641 642 683 684 687 699 "
        "776 822 875 881 889 "
    ),
    "furniture": ("423 431 453 493 495 516 520 526 532 548 553 559 564 648 703 765 831 857 894 "),
    "fruit": "948-957",
    "a fish": "0-6 389-397",
    "a landscape": "970 972 974-980",
    "a weapon": "413 456 471 657 744 763 764 777",
    "an animal": "0-397",
    "a cat": "281-285",
    "a spider": "72-77",
    "a bear": "294-297",
    "a turtle": "33-37",
    "a train": "466 547 565 705 820",
    "a clock": "409 530 892",
    "a mushroom": "947 991-997",
    "a crab": "118-121 125",
    "a bridge": "821 839 888 718",
    "a shark": "2-4",
    "a wolf": "269-271",
    "a bus": "654 779 874",
    "a poodle": "265-267",
    "a guitar": "402 546",
    "a parrot": "87-90",
    "a pizza": "963",
    "a zebra": "340",
    "a lighthouse": "437",
    "a teapot": "849",
    "a beetle": "300-307",
}
MORE_TUNING = {
    "a dog": "151-268",
    "food": "924-965",
    "an insect": "300-326",
    "a boat": "403 472 484 510 554 576 625 628 724 780 814 871 914",
    "clothing": (
        "399 400 411 445 459 474 501 568 578 601 608 610 614 617 638 639 652 655 689 697 735 "
        "775 824 834 841 842 869 887 "
    ),
    "a building": "425 442 449 483 497 498 538 580 663 668 698 727 832 853 915 437",
    "a primate": "365-384",
    "vegetables": "936-945",
    "a tool": "473 491 512 587 596 726 740 784 792 477",
    "a car": "436 468 511 609 627 656 661 751 817",
    "a snake": "52-68",
    "a butterfly": "321-326",
    "a lizard": "38-48",
    "a frog": "30-32",
    "a fox": "277-280",
    "an elephant": "101 385 386",
    "a truck": "555 569 675 717 864 867",
    "shoes": "502 514 630 770 774 788",
    "an aeroplane": "404 895 908",
    "a bicycle": "444 671",
    "a piano": "579 881",
    "a rabbit": "330-332",
    "a whale": "147 148",
    "a sailing boat": "484 724 780 871 914",
    "a retriever": "205-209",
    "a lobster": "122-124",
    "a tiger": "292",
    "a castle": "483",
    "a banana": "954",
    "an umbrella": "879",
}
HELD_OUT = {
    "a mammal": "101-106 147-299 330-388",
    "an amphibian": "25-32",
    "a wild cat": "286-293",
    "a hat": "439 452 515 667 808",
    "electronics": (
        "482 485 487 508 527 590 592 598 605 613 620 632 662 664 673 681 688 742 745 754 761 "
        "782 848 851 "
    ),
    "a kitchen appliance": "521 534 550 651 760 766 827 859 891",
    "a shop": "415 424 454 467 509 582 788 860 865",
    "a drink": "440 441 737 898 907 966 967 969",
    "a crustacean": "118-126",
    "a wading bird": "127-143",
    "a terrier": "179-195 199-203",
    "a spaniel": "152 156 215-221",
    "a salamander": "25-29",
    "a stork": "127 128",
    "a dragonfly": "319 320",
    "a pig": "341-343",
    "a penguin": "145",
    "an owl": "24",
    "a lion": "291",
    "a camel": "354",
    "a koala": "105",
    "a camera": "732 759",
    "a ball": "429 430 522 574 722 768 805 852 890",
    "a bottle": "440 720 737 898 907",
    "a church": "442 497",
    "a laptop": "620 681",
    "a tractor": "866",
    "a volcano": "980",
    "a strawberry": "949",
    "a hamburger": "933",
}


def truth(classes):
    wanted = np.zeros((1000, len(classes)), bool)
    for column, spans in enumerate(classes.values()):
        for first, _, last in (span.partition("-") for span in spans.split()):
            wanted[int(first) : int(last or first) + 1, column] = True
    return wanted


def judge(title, classes, filed, sorted_as):
    """`filed` is by each class alone, and `sorted_as(names)` by those classes together."""
    wanted, names = truth(classes), list(classes)
    right = (filed & wanted).sum(0)
    f1 = 2 * right / (filed.sum(0) + wanted.sum(0))
    kept, misfiled = [], []
    for first in range(BROAD):  # a broad class with two narrow ones, as a user would ask
        columns = [first, first + BROAD, first + 2 * BROAD]
        places, asked = sorted_as([names[column] for column in columns]), wanted[:, columns]
        is_right = (places >= 0) & asked[np.arange(len(places)), places]
        kept.append(is_right[asked.any(1)].mean())
        misfiled.append((places >= 0)[~asked.any(1)].mean())
    print(
        f"| {title} | {f1.mean():.2f} | {f1[:BROAD].mean():.2f} | {f1[BROAD:].mean():.2f} "
        f"| {np.mean(kept):.0%} ({min(kept):.0%}) | {np.mean(misfiled):.1%} ({max(misfiled):.1%}) |"
    )
    print(
        ", ".join(f"{n} {value:.2f}" for n, value in zip(names, f1, strict=True)), file=sys.stderr
    )


def words(folder, *models):
    from vitcli import Classifier

    WORK.mkdir(exist_ok=True)
    print("| | Mean F1 | Broad | Narrow | Wanted filed (worst) | Others misfiled (worst) |")
    print(f"|---|{'---:|' * 5}")
    for model in models or (SIGLIP, "google/siglip2-base-patch16-224"):

        def sorted_as(names, model=model):
            classifier = Classifier(model, classes=names, dtype="bfloat16", index=WORK / "words.db")
            results = classifier.classify(folder, reject_unknown=True)
            return np.array([r.chosen[0].index if r.chosen else -1 for r in results])

        for title, classes in (
            ("tuning", TUNING),
            ("more tuning", MORE_TUNING),
            ("held out", HELD_OUT),
        ):
            Classifier(model, classes=list(classes))  # encodes them all at once
            filed = np.stack([sorted_as([name]) == 0 for name in classes], 1)
            judge(f"{model}, {title}", classes, filed, sorted_as)


def plain_transformers(folder):
    import torch
    from transformers import AutoModel, AutoProcessor

    model, processor = AutoModel.from_pretrained(SIGLIP), AutoProcessor.from_pretrained(SIGLIP)
    texts, paths = [f"This is a photo of {name}." for name in JOB], sorted(Path(folder).iterdir())
    with torch.inference_mode():
        tokens = processor(text=texts, padding="max_length", return_tensors="pt")
        captions = torch.nn.functional.normalize(model.get_text_features(**tokens).pooler_output)
        for start in range(0, len(paths), 16):
            images = [Image.open(path).convert("RGB") for path in paths[start : start + 16]]
            pixels = processor(images=images, return_tensors="pt")
            print((model.get_image_features(**pixels).pooler_output @ captions.T).argmax(1))


def runs(folder):
    (index := WORK / "runs.db").unlink(missing_ok=True)
    classes = [word for name in JOB for word in ("--class", name)]
    flags = "-w", SIGLIP, *classes, "--reject-unknown"
    job = [*VITCLI, "classify", folder, *flags, "--index", index]
    commands = {
        "vitcli, one picture, to fill the cache": [
            *VITCLI,
            "classify",
            min(Path(folder).iterdir()),
            *flags,
        ],
        "transformers": [sys.executable, __file__, "plain_transformers", folder],
        "vitcli, new index": job,
        "vitcli, again": job,
    }
    for name, command in commands.items():
        show(name, timed(command))


def fill(count):
    """Small distinct files, and an index that gives each a random vector of the model's width."""
    from vitcli import Classifier
    from vitcli.images.sources import Source, identified
    from vitcli.storage.index import open_index

    folder, path = WORK / f"archive-{count}", WORK / f"archive-{count}.db"
    model, random = Classifier(SIGLIP).model, np.random.default_rng()
    Image.new("RGB", (8, 8)).save(content := io.BytesIO(), "PNG")
    files = [f"{folder}/{n // PICTURES_PER_FOLDER:04}/IMG_{n:07}.png" for n in range(count)]
    for file in filterfalse(os.path.exists, files):
        os.makedirs(os.path.dirname(file), exist_ok=True)
        Path(file).write_bytes(content.getvalue() + file.encode())
    time.sleep(2.1)  # until their timestamps can be trusted
    with open_index(path, model.fingerprint(), model.loader.max_pixels) as index:
        for file in files:
            if not index.identities([file.encode()]):
                identity = identified(Source(file)).identity
                vector = random.standard_normal(model.spec.embedding_width, "f4")
                index.add_outputs(identity.digest, vector.tobytes())
                index.add_file(file.encode(), identity)
    return folder, path


def search(count):
    folder, index = fill(int(count))
    command = [*VITCLI, "search", folder, "-w", SIGLIP, "--index", index, "--text", "a red bicycle"]
    for name in ("first search", "again", "again"):
        show(f"{count} pictures, {name}", timed(command))


def show(name, timing):
    print(f"| {name} | {timing.seconds:.2f} s | {timing.megabytes:.0f} MB |", flush=True)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (words, runs, search, plain_transformers)}
    jobs[sys.argv[1]](*sys.argv[2:])
