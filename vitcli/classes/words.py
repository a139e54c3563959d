"""Classes named in words, as a linear head over the image embedding."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vitcli.checkpoints.checkpoint import Checkpoint, TextSource
from vitcli.engines import LoadedModel
from vitcli.engines.texts import encode_texts
from vitcli.errors import UsageError
from vitcli.spec import TextTower
from vitcli.storage import cache
from vitcli.storage.vector_cache import fetch_vectors, store_vectors
from vitcli.vectors import Array, unit_length

TEXTS_WORTH_A_NOTE = 32
MAX_CACHED_TEXTS = 20_000
MAX_TEXTS = 1_000_000
SCALE_AND_BIAS = "\0scale and bias"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextHead:
    """Applied after the engine, so other classes need no other compiled model."""

    weight: Any  # (classes, width)
    bias: float

    def logits(self, embedding: Any, einsum: Callable[..., Any] = np.einsum) -> Any:
        """Also of tensors, with torch's `einsum`."""
        length = (einsum("d,d", embedding, embedding) + 1e-30) ** 0.5
        return einsum("cd,d->c", self.weight, embedding / length) + self.bias


def text_head(model: LoadedModel, classes: Sequence[str], prompts: Sequence[str]) -> TextHead:
    checkpoint = model.checkpoint
    tower, source = checkpoint.spec.text, checkpoint.text
    if tower is None or source is None:
        raise UsageError(
            f"{checkpoint.name}: has no text model, so it cannot take classes in words. Use CLIP "
            "or SigLIP, such as google/siglip-base-patch16-224; --labels renames a head's classes."
        )
    if lacking := [prompt for prompt in prompts if "{}" not in prompt]:
        raise UsageError(f"prompt {lacking[0]!r} has no {{}}. Put {{}} where the class goes.")
    if not all(name.strip() for name in classes) or len(classes) * len(prompts) > MAX_TEXTS:
        raise UsageError(f"A class is empty, or classes times prompts is over {MAX_TEXTS:,}.")
    texts = [prompt.replace("{}", name) for name in classes for prompt in prompts]
    key = cache.key_of(
        "texts", checkpoint.fingerprint, tower, _tokenizer_digests(checkpoint), cache.code_version()
    )
    known = fetch_vectors(key)
    if new := [text for text in dict.fromkeys(texts) if text not in known]:
        if len(new) > TEXTS_WORTH_A_NOTE:
            log.info("Encoding %d texts. Later runs skip this.", len(new))
        if len(known) > MAX_CACHED_TEXTS:
            known = {text: known[text] for text in known.keys() & texts}
        known |= _encode(new, model, tower, source)
        store_vectors(key, known)
    scale, bias = known[SCALE_AND_BIAS]
    by_class = np.stack([known[text] for text in texts]).reshape(len(classes), len(prompts), -1)
    return TextHead(unit_length(unit_length(by_class).mean(1)) * scale, float(bias))


def _tokenizer_digests(checkpoint: Checkpoint) -> list[str]:
    """Of its files, since parsing a large tokenizer takes longer than a search of an index."""
    folders = dict.fromkeys(file.path.parent for file in checkpoint.files)
    paths = (path for folder in folders for path in sorted(folder.glob("tokenizer*.json")))
    return [cache.file_digest(path) for path in paths if os.access(path, os.R_OK)]


def _encode(
    texts: list[str], model: LoadedModel, tower: TextTower, source: TextSource
) -> dict[str, Array]:
    from tokenizers import Tokenizer

    tokenizer, rows = Tokenizer.from_str(source.read_tokenizer()), []
    for text in texts:
        try:
            rows.append(tokenizer.encode(text).ids)
        except TypeError as error:
            raise UsageError(f"text {text!r} is not valid Unicode. Retype it.") from error
        if len(rows[-1]) > tower.length:
            raise UsageError(
                f"{text[:60]!r} is over the model's {tower.length} tokens. Shorten it."
            )
    encoded = encode_texts(
        model.checkpoint, np.array(rows, np.int64), tokenizer.padding["pad_id"], model.options
    )
    return dict(zip(texts, encoded[:, :-2], strict=True)) | {SCALE_AND_BIAS: encoded[0, -2:]}
