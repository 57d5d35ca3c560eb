"""`compile` and `doctor`."""

import os
from typing import Any

from kfvision.errors import InputError
from kfvision.storage import open_file
from kfvision_pipelines.kfp_server import Server, about, as_non_root, check_release
from kfvision_pipelines.parameters import escaped
from kfvision_pipelines.schedules import five_fields


def compile_to(
    target: str, image: str, output: str, cron: str, data: str, recipe: str, run_as_non_root: bool
) -> tuple[dict[str, Any], str]:
    if target not in ("kfp", "argo"):
        raise InputError(f"--target is '{target}'. Give kfp or argo.")
    if target == "kfp" and (cron or data or recipe):
        raise InputError("--cron, --data and --recipe are for the CronWorkflow. Add --target argo, or leave them out.")
    cron = cron and five_fields(cron)
    if cron and not data:
        raise InputError("--cron needs the data to train on. Give --data s3://BUCKET/FOLDER.")
    from kfvision_pipelines import argo
    from kfvision_pipelines.components import IMAGE
    from kfvision_pipelines.pipeline import as_yaml, compile_pipeline

    compiled = compile_pipeline(image or IMAGE)
    documents: tuple[dict[str, Any], ...] = compiled
    if run_as_non_root:
        documents = compiled.pipelineSpec, as_non_root(compiled.platformSpec)
    if target == "argo":
        parameters = {"data": data} | ({"recipe": recipe} if recipe else {})
        documents = argo.workflow_template(compiled), argo.cron_workflow(cron, escaped(parameters))
    if not output:
        return {"documents": list(documents)}, as_yaml(*documents).rstrip()
    store, key = open_file(output)
    store.write(key, as_yaml(*documents).encode())
    return {"output": store.uri_of(key)}, f"Wrote {store.uri_of(key)}"


def doctor(
    namespace: str, account: str, workspace: str, data: str, host: str, token: str
) -> tuple[dict[str, Any], str]:
    from kfvision.launch.kubernetes.api import Api
    from kfvision.launch.kubernetes.doctor import attempt, be_impatient, run_checks
    from kfvision.launch.kubernetes.site import Site, default_workspace
    from kfvision.storage.retries import retry_deadline

    site: Site | None = None

    def read_chart() -> str:
        nonlocal site
        site = Site.read(Api(namespace, account))
        site.set_environment()
        return f"It is installed in the namespace '{site.api.namespace}'."

    def read_kfp() -> str:
        with Server(host, site.api.namespace if site else namespace, token).connect() as (client, _):
            return check_release(about(client).release)

    checks = [attempt("chart", read_chart)]
    if host or os.environ.get("KF_PIPELINES_ENDPOINT"):
        checks.append(attempt("kfp", read_kfp))
    be_impatient()
    workspace = workspace or default_workspace(site)
    if site or workspace:
        with retry_deadline(seconds=2):
            checks += run_checks(site, workspace, data)
    text = "\n".join(f"{'ok' if ok else 'FAILED':<8}{name:<11}{message}" for name, ok, message in checks)
    return {"checks": [check._asdict() for check in checks], "ok": all(check.ok for check in checks)}, text
