"""Where records go. A file is not touched until there is a first record for it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from vitcli.errors import UsageError
from vitcli.files import is_same_file, writing
from vitcli.images.formats import SIGNATURE_BYTES, format_of
from vitcli.images.sources import Source
from vitcli.output.records import Layout
from vitcli.output.resuming import Finished, RunNote
from vitcli.output.writers import Writer, writer_for
from vitcli.results import Result
from vitcli.spec import Format

SUFFIXES = {f".{format}": format for format in Format} | {".ndjson": Format.JSONL}
RESUMABLE = (Format.JSONL, Format.CSV)
# A record that fits the buffer is finished by the last flush, even after Ctrl-C.
BUFFER_BYTES = 1 << 22


def choose_format(format: Format | None, output: Path | None, on_terminal: bool) -> Format:
    if output is not None:
        return format or SUFFIXES.get(output.suffix.lower(), Format.JSONL)
    if format == Format.PARQUET and on_terminal:
        raise UsageError("Parquet is not text. Add -o FILE.parquet.")
    return format or (Format.TABLE if on_terminal else Format.JSONL)


def check_output_path(
    output: Path, protected: Iterable[str | Path | int], is_model: bool = False
) -> None:
    """Fail now, not after the work, if `output` cannot or must not be written."""
    if os.path.isdir(output) or not os.path.isdir(output.parent):
        cause = "is a folder" if os.path.isdir(output) else "lies in a folder that does not exist"
        raise UsageError(f"{output}: {cause}. Name a file in an existing folder.")
    with writing(output):
        if not os.access(output if output.exists() else output.parent, os.W_OK):
            raise UsageError(f"{output}: cannot be written. Choose another place.")
        if not output.is_file():
            if is_model and output.exists():
                raise UsageError(f"{output}: is not a regular file. Name a .safetensors file.")
            return
        with output.open("rb") as file:
            start = file.read(SIGNATURE_BYTES)
    if any(is_same_file(path, output) for path in protected):
        raise UsageError(f"{output}: is an input of this run. Choose another name.")
    # A walk or a list of paths may lead to any picture or batch, so none is ever replaced.
    is_safetensors = start[7:9] == b"\0{"
    if format_of(start) or start.startswith(b"\x93NUMPY") or (is_safetensors and not is_model):
        raise UsageError(f"{output}: holds a picture or tensors. Choose another name.")


class Destination:
    """A context that writes results to a stream or a file, and may continue that file."""

    def __init__(
        self,
        target: Path | BinaryIO,
        format: Format,
        layout: Layout,
        settings: dict[str, str],
        resume: bool = False,
    ) -> None:
        self.target, self.format, self.layout = target, format, layout
        self.name = str(target) if isinstance(target, Path) else "stdout"
        self.can_resume = (
            isinstance(target, Path)
            and format in RESUMABLE
            and (target.is_file() or not target.exists())
        )
        if resume and not self.can_resume:
            raise UsageError("--resume needs -o FILE, in JSON Lines or CSV.")
        self._settings, self._resume = settings, resume
        self._writer_class = writer_for(format)
        self._writer: Writer | None = None
        self._unsaved_note: RunNote | None = None
        self._cleanup = ExitStack()
        self.finished: Finished | None = None

    def __enter__(self) -> "Destination":
        if self.can_resume and isinstance(self.target, Path):
            with writing(self.name), ExitStack() as on_failure:
                note = RunNote(self.target, self._settings)
                on_failure.callback(note.close)
                if self._resume and self.target.exists():
                    self.finished = Finished(self.target, self.format, note)
                self._unsaved_note = None if self.finished else note
                self._cleanup.push(on_failure.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        with writing(self.name):
            self._cleanup.close()

    def remaining(self, sources: Iterable[Source]) -> Iterator[Source]:
        return self.finished.remaining(sources) if self.finished else iter(sources)

    def write(self, result: Result) -> None:
        with writing(self.name):
            writer = self._writer or self.open()
            if self._unsaved_note and result.error is None:
                self._unsaved_note.save(writer.encode(result))
                self._unsaved_note = None
            writer.write(result)

    def open(self) -> Writer:
        """Start the output, if no record has done so."""
        if self._writer is None:
            with writing(self.name):
                self._writer = self._writer_class(self._stream(), self.layout, bool(self.finished))
            self._cleanup.callback(self._writer.close)
        return self._writer

    def _stream(self) -> BinaryIO:
        if not isinstance(self.target, Path):
            return self.target
        if not self.finished:
            return self._cleanup.enter_context(self.target.open("wb", BUFFER_BYTES))
        self.finished.tidy()
        return self._cleanup.enter_context(self.target.open("ab", BUFFER_BYTES))
