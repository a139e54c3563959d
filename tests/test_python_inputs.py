"""Pictures that are already in memory, and results as a data frame."""

import io
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from support import close

from vitcli import Classifier


def test_bytes_files_and_pixels_are_pictures(model, photos):
    classifier, path = Classifier(model), photos[1][1]
    content, pixels = Path(path).read_bytes(), np.array(Image.open(path))
    (just_written := io.BytesIO()).write(content)
    with open(path, "rb") as file:
        for given in (
            content,
            bytearray(content),
            just_written,
            file,
            pixels,
            torch.tensor(pixels),
        ):
            for inputs in (given, [given]):
                (result,) = classifier.classify(inputs)
                close(result.logits, model.expected(path))
                assert result.path == (path if given is file else "<image 0>")
    results = list(classifier.classify(np.stack([pixels, pixels[::-1]])))
    assert [result.path for result in results] == ["<image 0>[0]", "<image 0>[1]"]
    close(results[0].logits, model.expected(path))
    assert [result.path for result in classifier.classify(np.array(photos[1]))] == photos[1]


def test_floats_go_straight_to_the_model(model):
    classifier, batch = Classifier(model), torch.randn(3, 3, 16, 16).bfloat16()
    expected = [model.on_pixels(row.float().permute(1, 2, 0).numpy()) for row in batch]
    for given in (batch, batch.float().requires_grad_(), batch.double().numpy(), list(batch)):
        close([result.logits for result in classifier.classify(given)], expected)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (b"<html>", "not a picture"),
        (np.zeros((16, 16, 3), "f4"), "(N, 3, 16, 16)"),
        (np.zeros((3, 16, 16), "u1"), "(H, W, C)"),
        (np.zeros((16, 16, 3), int), "ambiguous"),
    ],
)
def test_what_is_no_picture_gets_one_error(model, given, cause):
    (result,) = Classifier(model).classify(given)
    assert cause in result.error


def test_a_data_frame_has_paths(model, photos):
    frame = pandas.DataFrame(Classifier(model).classify([photos[0], "gone.png"]))
    assert list(frame.path) == [*photos[1], "gone.png"] and "source" not in frame
    close(np.stack(frame[frame.error.isna()].logits), list(map(model.expected, photos[1])))
