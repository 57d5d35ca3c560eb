"""What the two operator stand-ins share."""

from datetime import UTC, datetime


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def seconds_since(timestamp):
    return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()


def condition(status, kind, value="True"):
    return next(
        (item for item in status.get("conditions", []) if (item["type"], item["status"]) == (kind, value)), None
    )


def set_condition(status, kind, reason, message, value="True"):
    if not condition(status, kind, value):
        new = {"type": kind, "status": value, "reason": reason, "message": message, "lastTransitionTime": now()}
        status["conditions"] = [*(item for item in status.get("conditions", []) if item["type"] != kind), new]
