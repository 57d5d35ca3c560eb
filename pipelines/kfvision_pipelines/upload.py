"""The chart's hook: `python -m kfvision_pipelines.upload FILE VERSION SCHEDULE_AS_JSON`."""

import json
import sys
from typing import Any

from kfvision.errors import KfvisionError
from kfvision_pipelines.kfp_server import PIPELINE, Server, pipeline_to_run
from kfvision_pipelines.schedules import Schedules, describe

CHARTS_SCHEDULE = "kfvision (chart)"  # no model can have this name


def upload(server: Server, path: str, version: str) -> str:
    with server.connect() as (client, namespace):
        pipeline_id = client.get_pipeline_id(PIPELINE, namespace)
        if pipeline_id is None:
            pipeline_id = client.upload_pipeline(path, PIPELINE, namespace=namespace).pipeline_id
        versions = client.list_pipeline_versions(
            pipeline_id, page_size=200, sort_by="created_at desc"
        ).pipeline_versions
        if versions and versions[0].display_name.startswith(version):
            return f"The newest version of '{PIPELINE}' is {version} already."
        # After a rollback, the same content has to become the newest version again, and names are unique.
        repeats = sum(one.display_name.startswith(version) for one in versions or ())
        client.upload_pipeline_version(path, f"{version}-{repeats + 1}" if repeats else version, pipeline_id)
    return f"Uploaded version {version} of '{PIPELINE}'."


def set_schedule(server: Server, cron: str, parameters: dict[str, Any], paused: bool) -> str:
    """It is made anew at each upgrade, and so runs the newest version."""
    with server.connect() as (client, namespace), pipeline_to_run(client, namespace) as pipeline:
        schedules = Schedules(client, namespace)
        if not cron:
            schedules.delete(schedules.named(CHARTS_SCHEDULE))
            return "The chart has no schedule."
        made = describe(schedules.set(CHARTS_SCHEDULE, cron, parameters, pipeline, PIPELINE, not paused))
    return f"The schedule is {'paused' if paused else 'next due at ' + ', '.join(made['next'])}."


if __name__ == "__main__":
    try:
        print(upload(Server(), *sys.argv[1:3]))
        print(set_schedule(Server(), **json.loads(sys.argv[3])))
    except KfvisionError as error:
        sys.exit(f"error: {error} The chart's pipeline.host names the server, and pipeline.upload=none skips this.")
