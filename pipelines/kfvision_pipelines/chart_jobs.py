"""The jobs that the chart runs, each as `python -m kfvision_pipelines.chart_jobs NAME ARGUMENT...`.

`upload FILE VERSION [FILE VERSION]... SCHEDULE_AS_JSON` and `uninstall` are its hooks. `gc KEEP_DAYS` is its CronJob.
"""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from kfvision.errors import InputError, KfvisionError
from kfvision.launch.kubernetes.api_server import Api
from kfvision.launch.kubernetes.manifests import KINDS, TRAINER_TOO_OLD, UPGRADE_TRAINER, operator_of
from kfvision.launch.kubernetes.workflows import PIPELINE
from kfvision_pipelines import runtime
from kfvision_pipelines.kfp_server import Server, about, as_file, check_release, fitted, pipeline_to_run
from kfvision_pipelines.schedules import Schedules, describe

CHARTS_SCHEDULE = "kfvision (chart)"  # no model can have this name


def check_operators(api: Api) -> str:
    found = [operator_of(api, kind) for kind in KINDS if api.serves(kind.resource)]
    if found == [TRAINER_TOO_OLD]:
        raise InputError(UPGRADE_TRAINER)
    return f"The cluster has {' and '.join(found) or 'no training operator yet'}."


def upload(server: Server, path: str, version: str) -> str:
    pipeline, platform = yaml.safe_load_all(Path(path).read_bytes())
    name = pipeline["pipelineInfo"]["name"]
    with server.connect() as (client, namespace):
        release = about(client).release
        said = check_release(release)
        version += f"-kfp{release.major}-{release.minor}" if release else ""
        client.create_experiment(PIPELINE, namespace=namespace)  # the UI's form wants one, and a new Profile has none
        with as_file(fitted((pipeline, platform), release)) as file:
            is_new = _make_newest(client, namespace, name, file, version, *_help_of(pipeline))
    return f"{said}\nThe newest version of '{name}' is {version} {'now' if is_new else 'already'}."


def _help_of(pipeline: dict[str, Any]) -> tuple[str, str]:
    """For the pipeline and its version, in Markdown. The UI's form shows no help of its own."""
    parameters = pipeline["root"]["inputDefinitions"]["parameters"]
    lines = [f"**{name}**: {parameters[name]['description']}" for name in sorted(parameters)]
    return pipeline["pipelineInfo"]["description"], "\n\n".join(lines)


def _make_newest(
    client: Any, namespace: str | None, pipeline: str, file: str, version: str, purpose: str, help_: str
) -> bool:
    pipeline_id = client.get_pipeline_id(pipeline, namespace)
    if pipeline_id is None:
        pipeline_id = client.upload_pipeline(file, pipeline, purpose, namespace=namespace).pipeline_id
    listed = client.list_pipeline_versions(pipeline_id, page_size=200, sort_by="created_at desc").pipeline_versions
    are_this = [bool(re.fullmatch(rf"{re.escape(version)}(-\d+)?", one.display_name)) for one in listed or ()]
    if are_this[:1] == [True]:
        return False
    # After a rollback, the same content has to become the newest version again, and names are unique.
    name = f"{version}-{sum(are_this) + 1}" if any(are_this) else version
    time.sleep(1)  # KFP dates versions to the second, and takes either of two that tie for the newest
    client.upload_pipeline_version(file, name, pipeline_id, description=help_)
    return True


def set_schedule(server: Server, cron: str, parameters: dict[str, Any], paused: bool) -> str:
    """It is made anew at each upgrade, and so runs the newest version."""
    if not cron:
        return remove_schedule(server)
    with server.connect() as (client, namespace), pipeline_to_run(client, namespace) as pipeline:
        made = Schedules(client, namespace).set(CHARTS_SCHEDULE, cron, parameters, pipeline, PIPELINE, not paused)
    return f"The schedule is {'paused' if paused else 'next due at ' + ', '.join(describe(made)['next'])}."


def remove_schedule(server: Server, ends_runs: bool = False) -> str:
    with server.connect() as connection:
        schedules = Schedules(*connection)
        schedules.delete(schedules.named(CHARTS_SCHEDULE), ends_runs)
    return "The chart has no schedule."


def _upload_hook(*words: str) -> None:
    *uploads, schedule = words
    with _ending_on_error():
        print(check_operators(Api()))
    with _ending_on_error("The chart's pipeline.host names the server, and pipeline.upload=none skips this."):
        said = [upload(Server(), path, version) for path, version in zip(uploads[::2], uploads[1::2], strict=True)]
        print(*dict.fromkeys("\n".join(said).splitlines()), sep="\n")  # each has the line on KFP's release
        print(set_schedule(Server(), **json.loads(schedule)))


def _uninstall_hook() -> None:
    with _ending_on_error("`helm uninstall --no-hooks` skips this, and leaves the schedule."):
        print(remove_schedule(Server(), ends_runs=True))  # no run works without the chart


def _gc(keep_days: str) -> None:
    with runtime.step() as site:  # for the chart's settings, and so that a failure reaches the webhook
        from kfvision.gc.collect import collect
        from kfvision_pipelines.cli.summary import freed_space

        workspace = runtime.workspace_of("", site)
        print(freed_space(collect(workspace, float(keep_days), False, []), workspace, dry_run=False))


@contextmanager
def _ending_on_error(hint: str = "") -> Iterator[None]:
    try:
        yield
    except KfvisionError as error:
        print(f"error: {error} {hint}", file=sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    jobs: dict[str, Callable[..., None]] = {"upload": _upload_hook, "uninstall": _uninstall_hook, "gc": _gc}
    jobs[sys.argv[1]](*sys.argv[2:])
