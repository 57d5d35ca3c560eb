"""Uploads the chart's pipeline, unless the server has it: `python -m kfvision_pipelines.upload FILE VERSION`."""

import sys

from kfvision.errors import KfvisionError
from kfvision_pipelines.kfp_server import PIPELINE, Server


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


if __name__ == "__main__":
    try:
        print(upload(Server(), *sys.argv[1:]))
    except KfvisionError as error:
        sys.exit(f"error: {error} The chart's pipeline.host names the server, and pipeline.upload=none skips this.")
