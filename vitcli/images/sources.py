"""One input on its way to the model."""

from __future__ import annotations

import errno
import hashlib
import io
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, BinaryIO, Final

from vitcli.errors import ImageError
from vitcli.storage.identity import Identity, digest_of, settled_stamp
from vitcli.storage.outputs import is_stream

if TYPE_CHECKING:
    from PIL import Image

    from vitcli.vectors import Array

MAX_PIPED_BYTES = 1 << 30
READ_WHOLE_UP_TO = 1 << 20
DIGEST_LENGTH = 32
URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")


@dataclass(frozen=True, slots=True)
class Source:
    path: str
    """A file or URL; for a picture in memory, only its name."""
    row: int | None = None
    """Which picture of a tensor batch."""
    image: Image.Image | None = None
    error: str | None = None
    """Set where finding the input already failed."""
    identity: Identity = Identity()  # noqa: RUF009 (a tuple)
    """As far as it is known: listings give a stamp, and `identified` the rest."""
    content: bytes | None = None
    """The file's bytes, where they have been read already."""
    values: Array | None = None
    """A tensor in memory, (C, H, W)."""
    pixels: Array | None = None
    """What the loader made of it, kept for a second stage."""

    @property
    def name(self) -> str:
        """The `path` of its record."""
        return self.path if self.row is None else f"{self.path}[{self.row}]"

    @property
    def is_tensor(self) -> bool:
        return self.values is not None or (self.row is not None and self.image is None)

    @property
    def held_bytes(self) -> int:
        """How much memory it takes while it waits."""
        if self.image is None and self.content is None and self.values is None:
            return 0
        pixels = self.image.width * self.image.height if self.image else 0
        arrays = (array.nbytes for array in (self.values, self.pixels) if array is not None)
        return 4 * pixels + len(self.content or b"") + sum(arrays)

    def emptied(self) -> Source:
        """Without the picture, which a kept result must not keep."""
        return Source(self.path, self.row, identity=self.identity) if self.held_bytes else self

    def open(self) -> BinaryIO:
        return open_bytes(self.path) if self.content is None else io.BytesIO(self.content)


PAUSE: Final = Source("")
"""Stands in a stream where the next input may be long in coming: answer the earlier ones first."""


def is_url(path: str) -> bool:
    return URL.match(path) is not None


def describe(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _without_waiting(path: str, flags: int) -> int:
    # Opening a FIFO that nobody writes to would otherwise wait for ever.
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def open_bytes(path: str) -> BinaryIO:
    """A seekable stream of a file, a pipe or a URL."""
    try:
        if is_url(path):
            from vitcli.images.remote import download

            return io.BytesIO(download(path))
        with open(path, "rb", buffering=0, opener=_without_waiting) as file:
            status = os.fstat(file.fileno())
            mode = status.st_mode
            if stat.S_ISREG(mode) and status.st_size > READ_WHOLE_UP_TO:
                return open(os.dup(file.fileno()), "rb")
            if stat.S_ISREG(mode):  # at once, since each read hands the GIL over and back
                return io.BytesIO(file.readall())
            if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
                raise OSError(errno.EINVAL, "It is a device, not a file")
            os.set_blocking(file.fileno(), True)
            content = io.BufferedReader(file).read(MAX_PIPED_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ImageError(
            f"cannot be read: {describe(error)}. Check the path and its rights."
        ) from error
    if len(content) > MAX_PIPED_BYTES:
        raise ImageError("is over the 1 GiB limit for piped bytes. Save it and give its path.")
    return io.BytesIO(content)


def identified(source: Source) -> Source:
    """With its identity, taken before decoding so that it is never newer than the answer."""
    if source.error is not None or source.image is not None or source.is_tensor:
        return source
    stamp = current_stamp(source)
    with source.open() as stream:
        content = stream.getvalue() if isinstance(stream, io.BytesIO) else None
        identity = Identity(stamp, digest_of(stream)[:DIGEST_LENGTH])
    return replace(source, identity=identity, content=content)


def current_stamp(source: Source) -> str:
    if source.identity.stamp or is_url(source.path):
        return source.identity.stamp
    try:
        status = os.stat(source.path)
    except (OSError, ValueError):
        return ""
    return settled_stamp(status) if stat.S_ISREG(status.st_mode) else ""


def stamped(source: Source) -> Source:
    """An object that no listing has stamped costs a request."""
    if is_url(source.path) and not source.identity.stamp:
        from vitcli.images.remote import stamp

        with suppress(OSError):
            return replace(source, identity=Identity(stamp(source.path)))
    return source


def identity_if_unchanged(source: Source, earlier: Identity) -> Identity | None:
    """The source's identity now, if it is still the picture that `earlier` was taken of."""
    source = stamped(source)
    if earlier.stamp and current_stamp(source) == earlier.stamp:
        return earlier
    if not earlier.digest or is_stream(source.path):  # to compare a pipe would use it up
        return None
    try:
        now = identified(source).identity
    except ImageError:  # an unplugged disk must not cost the answers
        return earlier
    return now if now.digest == earlier.digest else None


def groups_of(sources: Iterable[Source], size: int) -> Iterator[list[Source]]:
    """A group ends early with a pause, or with a picture that takes memory."""
    group: list[Source] = []
    for source in sources:
        group.append(source)
        if source is PAUSE or len(group) == size or source.held_bytes:
            yield group
            group = []
    yield group


def shard_of(sources: Iterable[Source], part: int, parts: int) -> Iterator[Source]:
    """Part `part` (from 1) of the inputs. A name's part never depends on the other names."""
    for source in sources:
        digest = hashlib.blake2b(os.fsencode(os.path.normpath(source.name)), digest_size=8).digest()
        if source is PAUSE or int.from_bytes(digest, "big") % parts == part - 1:
            yield source
