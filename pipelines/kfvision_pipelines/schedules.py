"""Recurring runs in KFP, each known by its name, on ordinary five-field cron in UTC."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from cronsim import CronSim, CronSimError

from kfvision.errors import InputError
from kfvision_pipelines.kfp_server import RUN_ENDS, about, spares_runs_of_deleted_schedules
from kfvision_pipelines.parameters import escaped

_OURS = "Made by kfvision."
_SHORT_FORMS = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}
_EXAMPLE = "Give five fields in quotes, such as '0 2 * * *' for 02:00 UTC."


@dataclass(frozen=True)
class Schedules:
    client: Any
    namespace: str | None

    def all(self) -> list[Any]:
        found, token = [], ""
        while True:
            page = self.client.list_recurring_runs(token, page_size=100, sort_by="created_at", namespace=self.namespace)
            found += [one for one in page.recurring_runs or () if one.description == _OURS]
            token = page.next_page_token
            if not token:
                return found

    def named(self, name: str) -> list[Any]:
        """The newest comes last. Earlier ones are paused, and wait for their last run."""
        return [one for one in self.all() if one.display_name == name]

    def set(
        self,
        name: str,
        schedule: str,
        parameters: Mapping[str, Any],
        pipeline: Mapping[str, str],
        experiment: str,
        enabled: bool = True,
    ) -> Any:
        """KFP cannot change one. The new one comes first, so that a failure leaves the old."""
        old = self.named(name)
        made = self.client.create_recurring_run(
            self.client.create_experiment(experiment, namespace=self.namespace).experiment_id,
            name,
            _OURS,
            cron_expression=for_kfp(schedule),
            max_concurrency=1,
            no_catchup=True,
            enabled=enabled,
            params=escaped(parameters),
            **pipeline,
        )
        self.delete(old)
        return made

    def delete(self, schedules: list[Any], ends_runs: bool = False) -> list[Any]:
        """A run that one has started goes on. Where deleting would end it, the schedule is paused, and given back."""
        is_safe = ends_runs or spares_runs_of_deleted_schedules(about(self.client).release)
        kept = [one for one in schedules if not is_safe and self._is_running(one)]
        for one in schedules:
            if one in kept:
                self.client.disable_recurring_run(one.recurring_run_id)
            else:
                # The client's own delete_recurring_run cannot pass this policy.
                api = self.client.recurring_runs
                api.recurring_run_service_delete_recurring_run(one.recurring_run_id, propagation_policy="ORPHAN")
        return kept

    def _is_running(self, schedule: Any) -> bool:
        its_own = {"key": "recurring_run_id", "operation": "EQUALS", "stringValue": schedule.recurring_run_id}
        newest = self.client.list_runs(
            page_size=1,
            sort_by="created_at desc",
            experiment_id=schedule.experiment_id,
            filter=json.dumps({"predicates": [its_own]}),
        )
        return any(run.state not in RUN_ENDS for run in newest.runs or ())

    def existing(self, name: str) -> list[Any]:
        if found := self.named(name):
            return found
        names = ", ".join(sorted({one.display_name for one in self.all()})) or "none"
        raise InputError(f"There is no schedule '{name}' (there are: {names}). Check the name and --namespace.")


def describe(schedule: Any) -> dict[str, Any]:
    fields, enabled = schedule.trigger.cron_schedule.cron.partition(" ")[2], schedule.mode == "ENABLE"
    return {
        "name": schedule.display_name,
        "id": schedule.recurring_run_id,
        "cron": fields,
        "enabled": enabled,
        "next": next_times(fields) if enabled else [],
        "parameters": schedule.runtime_config.parameters,
    }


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
