"""Where records go: a stream, a file that grows and can be resumed, or one that appears whole."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from vitcli.errors import UsageError
from vitcli.images.formats import SIGNATURE_BYTES, format_of
from vitcli.images.sources import Source
from vitcli.output.formats import Format, writer_for
from vitcli.output.records import Layout
from vitcli.output.rereading import ResultsFile
from vitcli.output.resuming import Finished
from vitcli.output.run_note import RunNote
from vitcli.output.writer import Writer
from vitcli.results import Result
from vitcli.storage.atomic import replacing, writing
from vitcli.storage.outputs import OVERWRITE, RunIdentity, claim, holds_data, is_stream

RESUMABLE = (Format.JSONL, Format.CSV)
# A record that fits the buffer is finished by the last flush, even after Ctrl-C.
BUFFER_BYTES = 1 << 22


class Destination:
    """Writes records to a stream. Nothing is touched until there is a first one."""

    can_resume = keeps_old_file = False
    finished: Finished | None = None

    def __init__(self, target: Path | BinaryIO, format: Format, layout: Layout) -> None:
        self.target, self.format, self.layout = target, format, layout
        self.name = str(target) if isinstance(target, Path) else "stdout"
        self._writer_class = writer_for(format)
        self._writer: Writer | None = None
        self._cleanup = ExitStack()

    def resume(self, sorted_into: Path | None) -> None:
        raise UsageError("--resume needs -o FILE, in JSON Lines or CSV.")

    def close(self) -> None:
        with writing(self.name):
            self._cleanup.close()

    def remaining(self, sources: Iterable[Source]) -> Iterator[Source]:
        return self.finished.remaining(sources) if self.finished else iter(sources)

    def write(self, result: Result) -> None:
        with writing(self.name):
            self._open().write(result)

    def complete(self) -> None:
        """Every input has its record, if there was any."""
        with writing(self.name):
            self._open()

    def _open(self) -> Writer:
        if self._writer is None:
            self._writer = self._writer_class(self._stream(), self.layout, bool(self.finished))
            self._cleanup.callback(self._writer.close)
        return self._writer

    def _stream(self) -> BinaryIO:
        if isinstance(self.target, Path):
            return self._cleanup.enter_context(self.target.open("wb", BUFFER_BYTES))
        return self.target


class GrowingFile(Destination):
    can_resume = True

    def __init__(self, path: Path, format: Format, layout: Layout, identity: RunIdentity) -> None:
        super().__init__(path, format, layout)
        self.path, self.note = path, RunNote(path, identity)

    def resume(self, sorted_into: Path | None) -> None:
        if holds_data(self.path):
            with writing(self.name):
                file = ResultsFile(self.path, self.format == Format.CSV, self.layout)
                self.finished = Finished(file, self.note, sorted_into)

    def write(self, result: Result) -> None:
        with writing(self.name):
            writer = self._open()
            content = writer.encode(result)
            self.note.add(self.note.receipt(content, result.source))  # a spare receipt is harmless
            writer.emit(content)
        if self.finished:
            self.finished.answered(result.source)

    def _stream(self) -> BinaryIO:
        self._cleanup.callback(self.note.close)
        if not self.finished:
            stream = super()._stream()
            self.note.rewrite([])
            return stream
        self.finished.prepare()
        self._cleanup.callback(self.finished.tidy)
        return self._cleanup.enter_context(self.path.open("ab", BUFFER_BYTES))


class WholeFile(Destination):
    """After an interruption it holds the records so far, unless that would replace an old file."""

    def __init__(self, path: Path, format: Format, layout: Layout) -> None:
        super().__init__(path, format, layout)
        self.path, self.keeps_old_file = path, holds_data(path)
        self._publishing = ExitStack()
        self._is_sound = True

    def write(self, result: Result) -> None:
        self._is_sound = False
        super().write(result)
        self._is_sound = True

    def complete(self) -> None:
        super().complete()
        self.keeps_old_file = False

    def close(self) -> None:
        with suppress(_Unwanted), self._publishing:
            super().close()
            if self.keeps_old_file or not self._is_sound:
                raise _Unwanted

    def _stream(self) -> BinaryIO:
        scratch = self._publishing.enter_context(replacing(self.path))
        return self._cleanup.enter_context(scratch.open("wb", BUFFER_BYTES))


class _Unwanted(Exception):
    """Leaves `replacing` without replacing anything."""


@contextmanager
def open_file(
    path: Path,
    format: Format,
    layout: Layout,
    identity: RunIdentity | None,
    inputs: Iterable[str | Path | int],
    may_exist: bool,
) -> Iterator[Destination]:
    """The destination for a path, claimed for this run. Without an identity it appears whole."""
    grows = format in RESUMABLE and identity is not None
    if is_stream(path):
        yield Destination(path, format, layout)
        return
    way_out = "--resume to continue it or " * grows + OVERWRITE
    with claim(path, may_exist, inputs, way_out=way_out):
        _refuse_pictures(path)
        yield (
            GrowingFile(path, format, layout, identity)
            if grows and identity is not None
            else WholeFile(path, format, layout)
        )


def _refuse_pictures(path: Path) -> None:
    """A walk or a list of paths may lead to any picture or batch, so none is ever replaced."""
    if holds_data(path):
        with writing(path), path.open("rb") as file:
            start = file.read(SIGNATURE_BYTES)
        if format_of(start) or start.startswith(b"\x93NUMPY") or start[7:9] == b"\0{":
            raise UsageError(f"{path}: holds a picture or tensors. Choose another name.")
