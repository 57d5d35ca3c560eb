"""What a step tells the local runner. Standard output is their only channel, so each event is one marked line."""

import json
import os
import sys
from typing import Any

ENABLING_VARIABLE = "KFVISION_STEP_EVENTS"

_MARK = "@kfvision-event "


def are_enabled() -> bool:
    return ENABLING_VARIABLE in os.environ


def send(kind: str, **fields: Any) -> None:
    sys.stdout.write(f"\n{_MARK}{json.dumps({'kind': kind, **fields})}\n")
    sys.stdout.flush()


def parse(line: str) -> dict[str, Any] | None:
    line = line.strip()
    if not line.startswith(_MARK):
        return None
    event: dict[str, Any] = json.JSONDecoder().raw_decode(line, len(_MARK))[0]
    return event
