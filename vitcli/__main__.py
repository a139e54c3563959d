"""The process around the command line, which spares a short run Python's housekeeping."""

import gc
import os
import sys

# Imports make only objects that stay, and looking through them for cycles takes 10% of a short run.
COLLECT_EVERY = 200_000


def run() -> None:
    gc.set_threshold(COLLECT_EVERY)
    # OpenVINO then leaves out its converter, which only compiling needs.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    from vitcli.cli.main import main

    try:
        main()
    except SystemExit as stop:
        # Every file is closed by now. Only torch, and Ray with it, clean up at exit.
        if stop.code == 0 and not {"torch", "ray"} & sys.modules.keys():
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)
        raise


if __name__ == "__main__":
    run()
