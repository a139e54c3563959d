"""Write scikit-learn's handwritten digits as class folders: FOLDER/train and FOLDER/test."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

HELD_OUT_EVERY = 5

if __name__ == "__main__":
    digits = load_digits()
    for index, (levels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = Path(sys.argv[1], "train" if index % HELD_OUT_EVERY else "test", str(digit))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.rint(levels * 255 / 16).astype(np.uint8)).save(
            folder / f"{index:04}.png"
        )
