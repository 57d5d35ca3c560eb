"""`schedule` and its verbs."""

from typing import Any

from kfvision.errors import KfvisionError
from kfvision_pipelines.cli.request import Request
from kfvision_pipelines.cli.submit_command import checked_parameters
from kfvision_pipelines.kfp_server import Server, pipeline_to_run
from kfvision_pipelines.schedules import Schedules, describe, five_fields


def create(request: Request, cron: str, server: Server, experiment: str, image: str) -> tuple[dict[str, Any], str]:
    cron = five_fields(cron)
    server.address()  # a missing --host is named before the recipe's slow checks
    name, parameters = checked_parameters(request)
    with server.connect() as (client, namespace), pipeline_to_run(client, namespace, image) as pipeline:
        return _shown([Schedules(client, namespace).set(name, cron, parameters, pipeline, experiment)])


def listing(server: Server) -> tuple[dict[str, Any], str]:
    with server.connect() as connection:
        return _shown(Schedules(*connection).all())


def switch(name: str, server: Server, enabled: bool) -> tuple[dict[str, Any], str]:
    with server.connect() as (client, namespace):
        schedules = Schedules(client, namespace)
        newest = schedules.existing(name)[-1]
        (client.enable_recurring_run if enabled else client.disable_recurring_run)(newest.recurring_run_id)
        return _shown(schedules.named(name))


def delete(name: str, server: Server) -> tuple[dict[str, Any], str]:
    with server.connect() as connection:
        schedules = Schedules(*connection)
        if schedules.delete(schedules.existing(name)):
            raise KfvisionError(
                f"The schedule '{name}' is only paused: this KFP would end its run with it. Delete it after that run."
            )
    return {"deleted": name}, f"Deleted the schedule '{name}'."


def _shown(schedules: list[Any]) -> tuple[dict[str, Any], str]:
    described, lines = list(map(describe, schedules)), []
    for one in described:
        times = ", ".join(at[:16].replace("T", " ") for at in one["next"])
        lines.append(f"{one['name']}\t{one['cron']}\t{f'next, in UTC: {times}' if one['enabled'] else 'paused'}")
    return {"schedules": described}, "\n".join(lines) or "There are no schedules."
