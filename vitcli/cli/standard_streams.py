"""Standard streams that were closed when the program started."""

import io
import os
import sys

from vitcli.errors import OutputError


class _ClosedStdout(io.TextIOWrapper):
    def write(self, text: str) -> int:
        raise OutputError("cannot write stdout: it is closed. Send it to a file or to /dev/null.")


def replace_closed_streams() -> None:
    """Else the next file opened would get the free number, and with it what libraries print."""
    for name, mode in (("stdin", "rb"), ("stdout", "wb"), ("stderr", "wb")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)  # the lowest free one
            os.set_inheritable(descriptor, True)
            wrap = _ClosedStdout if name == "stdout" else io.TextIOWrapper
            stream = open(descriptor, mode, closefd=False)  # noqa: SIM115
            setattr(sys, name, wrap(stream, errors="backslashreplace"))
