"""A file that is read more than once, and has to be the same each time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vitcli.errors import WeightsError
from vitcli.storage.cache import file_digest
from vitcli.storage.identity import settled_stamp, stamp_of


class PinnedFile:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._stamp = settled_stamp(self.path.stat())
        self._digest = "" if self._stamp else file_digest(self.path)

    @property
    def digest(self) -> str:
        if not self._digest:
            with self.unchanged():
                digest = file_digest(self.path)
            self._digest = digest
        return self._digest

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """What is read inside is the pinned content, or this raises."""
        try:
            yield
        finally:  # also after an error, which a change would explain
            if self._has_changed():
                raise WeightsError(
                    f"{self.path}: has changed since it was opened. Start again once it is whole."
                )

    def _has_changed(self) -> bool:
        try:
            if stamp_of(self.path.stat()) == self._stamp:
                return False
            return not self._digest or file_digest(self.path) != self._digest
        except OSError:
            return True
