"""An explanation as a PNG: the picture beside its heat map, with labels and scores."""

import hashlib
import os
import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from vitcli.explain.job import Explanation
from vitcli.output.sorting import candidate_paths, safe_name
from vitcli.output.text import printable, significant
from vitcli.storage.atomic import locked, replacing, writing
from vitcli.storage.outputs import refuse_existing

CAPTION_CHARACTERS = 38


class HeatMapFolder:
    """Even with `overwrite`, it replaces only its own map of the same picture and class."""

    def __init__(self, folder: Path, overwrite: bool = False) -> None:
        self.folder, self.overwrite, self.count = folder, overwrite, 0

    def add(self, explanation: Explanation) -> Path:
        origin = f"{os.path.abspath(explanation.path)}\0{explanation.target.index}"
        mark = hashlib.sha256(os.fsencode(origin)).hexdigest()
        names = candidate_paths(
            origin, self.folder / f"{safe_name(Path(explanation.path).stem)}.png"
        )
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        for path in names:
            with locked(path, wait=True):
                if os.path.lexists(path) and _mark_of(path) != mark:
                    continue
                refuse_existing(path, self.overwrite)
                with replacing(path) as scratch, warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Glyph")  # a script that the font lacks
                    draw(explanation).savefig(
                        scratch, format="png", dpi=100, metadata={"vitcli": mark}
                    )
            break
        self.count += 1
        return path


def draw(explanation: Explanation) -> Figure:
    pixels, heat, target = explanation.pixels, explanation.heat, explanation.target
    colours = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, 2)
    figure = Figure(figsize=(8, 4.9))
    left, right = figure.subplots(1, 2)
    figure.subplots_adjust(left=0.02, right=0.98, bottom=0.16, top=0.92, wspace=0.04)
    left.imshow(colours)
    right.imshow(colours.mean(2), cmap="gray", vmin=0, vmax=255)
    rows, columns = (count * explanation.patch - 0.5 for count in heat.shape)
    # One very hot patch must not push all the others to black.
    top = max(float(np.quantile(heat, 0.99)), 1e-30)
    right.imshow(
        heat,
        "inferno",
        vmax=top,
        alpha=0.7,
        interpolation="bicubic",
        extent=(-0.5, columns, rows, -0.5),
    )
    ranking = "\n".join(f"{significant(p.score)}  {_caption(p.label)}" for p in explanation.best)
    for axes, title, note in (
        (left, _caption(os.path.basename(explanation.path)), ranking),
        (
            right,
            _caption(target.label),
            f"score {significant(target.score)}, logit {target.logit:.2f}",
        ),
    ):
        axes.set_axis_off()
        axes.set_title(title, loc="left", parse_math=False)
        axes.text(0, -0.03, note, transform=axes.transAxes, va="top", parse_math=False)
    return figure


def _caption(text: str) -> str:
    text = printable(text)
    return text if len(text) <= CAPTION_CHARACTERS else f"{text[: CAPTION_CHARACTERS - 3]}..."


def _mark_of(path: Path) -> object:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get("vitcli")
    except OSError:
        return None
