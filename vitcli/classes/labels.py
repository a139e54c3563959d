"""Lists of class names, as lines or as JSON."""

import json
import re
from pathlib import Path
from typing import Any

from vitcli.errors import UsageError
from vitcli.storage.text import read_text

LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*["\[\]{]|\[\s*\d+\s*,)')


def read_labels(path: Path) -> tuple[str, ...]:
    text = read_text(path)
    if path.suffix.lower() == ".json" or LOOKS_LIKE_JSON.match(text):
        try:
            names = _from_json(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"{path}: is not a JSON list of names or a map between index and name ({error}). "
                "Correct it, or save one name per line."
            ) from error
    else:
        names = [line for line in text.split("\n") if line.strip()]
    if not names:
        raise UsageError(f"{path}: holds no names. Give one name per line.")
    return tuple(name.strip() for name in names)


def _from_json(content: Any) -> list[str]:
    if isinstance(content, dict):
        for wrapper in ("id2label", "labels", "classes", "names"):
            if isinstance(content.get(wrapper), dict | list):
                return _from_json(content[wrapper])
        if all(type(index) is int for index in content.values()):  # torchvision's class_to_idx
            by_index = {index: name for name, index in content.items()}
        else:
            by_index = {int(index): name for index, name in content.items()}
        if sorted(by_index) != list(range(len(content))):
            raise ValueError("its indices do not run from 0 without gaps")
        content = [by_index[index] for index in range(len(content))]
    if not isinstance(content, list):
        raise ValueError(f"it holds a {type(content).__name__}")
    # Keras' imagenet_class_index.json pairs each synset with its name.
    names = [entry[-1] if isinstance(entry, list) and entry else entry for entry in content]
    if wrong := [name for name in names if type(name) not in (str, int)]:
        raise ValueError(f"{wrong[0]!r} is not a name")
    return list(map(str, names))
