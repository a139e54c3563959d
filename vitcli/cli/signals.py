"""Every polite way of stopping the program acts as Ctrl-C does."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]

_put_off: list[int] | None = None


def interrupt_on_signals() -> None:
    for number in STOPS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal waits until the end of the block, unless the user insists."""
    global _put_off
    arrived: list[int] = []
    _put_off = arrived
    try:
        yield
    finally:
        _put_off = None
    if arrived:
        raise KeyboardInterrupt


def _interrupt(number: int, _: object) -> None:
    # A closing terminal sends SIGHUP twice, so only a second Ctrl-C insists.
    if _put_off is None or (number == signal.SIGINT and number in _put_off):
        raise KeyboardInterrupt
    _put_off.append(number)
