"""Ordinary five-field cron, in UTC, and the forms that KFP and Argo read."""

import re
from datetime import UTC, datetime
from itertools import islice

from cronsim import CronSim, CronSimError

from kfvision.errors import InputError

_SHORT_FORMS = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}
_EXAMPLE = "Give five fields in quotes, such as '0 2 * * *' for 02:00 UTC."


def five_fields(cron: str) -> str:
    """Checked, and with weekdays that Go's cron takes: it knows no 7."""
    fields = _SHORT_FORMS.get(cron.strip().lower(), cron).split()
    if len(fields) != 5 or re.search(r"[#?]|\b\d*L|\dW", " ".join(fields).upper()):
        raise InputError(f"The schedule '{cron}' is no plain cron. {_EXAMPLE}")
    try:
        parsed = CronSim(" ".join(fields), datetime.now(UTC))
    except CronSimError as error:
        raise InputError(f"The schedule '{cron}' cannot be read: {error}. {_EXAMPLE}") from None
    if "7" in fields[4] and not fields[4].startswith("*"):
        fields[4] = ",".join(map(str, sorted({day % 7 for day in parsed.weekdays if isinstance(day, int)})))
    return " ".join(fields)


def for_kfp(cron: str) -> str:
    """Its first field is the second, so to KFP `0 2 * * *` would mean every hour."""
    return f"0 {five_fields(cron)}"


def next_times(cron: str, after: datetime | None = None) -> list[str]:
    return [at.isoformat() for at in islice(CronSim(five_fields(cron), after or datetime.now(UTC)), 3)]
