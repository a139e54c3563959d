"""How long jobs report on themselves."""

from collections.abc import Iterable, Iterator


class Progress:
    """Shows nothing. The command line passes a subclass that draws a bar."""

    def start(self, description: str, total: int | None = None) -> None:
        """A new step of the job begins."""

    def set_total(self, total: int) -> None:
        """The step's length has become known."""

    def advance(self, steps: int = 1) -> None:
        """Part of the step is done."""

    def track[T](
        self, items: Iterable[T], description: str, total: int | None = None
    ) -> Iterator[T]:
        self.start(description, total)
        for item in items:
            yield item
            self.advance()


SILENT = Progress()
