"""Reading users' text files."""

from pathlib import Path

from vitcli.errors import UsageError

MAX_TEXT_BYTES = 1 << 30


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UsageError(f"{path}: is over the 1 GiB limit for a text file. Split it.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise UsageError(f"{path}: is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
    return text
