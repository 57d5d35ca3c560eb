"""Ends a worker whose launcher or torchrun agent was killed, so that no orphan goes on writing checkpoints."""

import os
import select
import threading

_INTERVAL_S = 0.25


def exit_with_parents(stdin_is_lifeline: bool) -> None:
    """A local launcher holds the other end of standard input and never writes, so it reads as ended when that dies."""
    agent = os.getppid()

    def watch() -> None:
        while os.getppid() == agent:
            launcher_is_gone, _, _ = select.select([0] if stdin_is_lifeline else [], [], [], _INTERVAL_S)
            if launcher_is_gone:
                break
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
