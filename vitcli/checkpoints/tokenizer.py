"""A checkpoint's tokenizer, set up to pad as its text tower was trained."""

import unicodedata
from pathlib import Path

from vitcli.checkpoints.tensor_files import read_json
from vitcli.errors import WeightsError

# What open_clip's cleaning does to well-formed text: ligatures, wide letters, curly quotes, HTML.
COMPOSED = map(chr, (*range(0xFB00, 0xFB05), *range(0xFF01, 0xFF5F)))
TIDIED = {
    **{letter: unicodedata.normalize("NFKC", letter) for letter in COMPOSED},
    **dict.fromkeys("\u02bc\u2018\u2019\u201a\u201b", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u201f", '"'),
    **{"&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#39;": "'"},
}


def read_tokenizer(folder: Path, length: int, is_clip: bool, tidied: bool = False) -> str:
    from tokenizers import Tokenizer, normalizers

    path, config_path = folder / "tokenizer.json", folder / "tokenizer_config.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower
        raise WeightsError(
            f"{path}: cannot be read ({error}). Classes in words need it: copy it from the model "
            "that this one was trained from, or name that model with --base."
        ) from error
    config = read_json(config_path) if config_path.exists() else {}
    if config.get("do_lower_case") and tokenizer.normalizer is not None:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), tokenizer.normalizer])
    if tidied:
        steps = [normalizers.Replace(odd, plain) for odd, plain in TIDIED.items()]
        tokenizer.normalizer = normalizers.Sequence([*steps, *filter(None, [tokenizer.normalizer])])
    pad = "<|endoftext|>" if is_clip else config.get("pad_token")
    pad = pad["content"] if isinstance(pad, dict) else pad
    # SigLIP reads the last position, so the padding token is part of the answer.
    if pad is None or (pad_id := tokenizer.token_to_id(pad)) is None:
        raise WeightsError(f"{config_path}: names no usable pad_token. Restore the original file.")
    tokenizer.no_truncation()
    tokenizer.enable_padding(pad_id=pad_id, pad_token=pad, length=length)
    return str(tokenizer.to_str())
