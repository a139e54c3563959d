"""A checkpoint's tokenizer, set up to pad as its text tower was trained."""

from pathlib import Path

from vitcli.checkpoints.tensor_files import read_json
from vitcli.errors import WeightsError


def read_tokenizer(folder: Path, length: int, is_clip: bool) -> str:
    from tokenizers import Tokenizer, normalizers

    path, config_path = folder / "tokenizer.json", folder / "tokenizer_config.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower
        raise WeightsError(
            f"{path}: cannot be read ({error}). Classes in words need it: copy it from the model "
            "that this one was trained from."
        ) from error
    config = read_json(config_path) if config_path.exists() else {}
    if config.get("do_lower_case") and tokenizer.normalizer is not None:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), tokenizer.normalizer])
    pad = "<|endoftext|>" if is_clip else config.get("pad_token")
    pad = pad["content"] if isinstance(pad, dict) else pad
    # SigLIP reads the last position, so the padding token is part of the answer.
    if pad is None or (pad_id := tokenizer.token_to_id(pad)) is None:
        raise WeightsError(f"{config_path}: names no usable pad_token. Restore the original file.")
    tokenizer.no_truncation()
    tokenizer.enable_padding(pad_id=pad_id, pad_token=pad, length=length)
    return str(tokenizer.to_str())
