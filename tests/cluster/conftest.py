import uuid

import pytest
from cluster.installed_site import running_site


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, running_site(tmp_path_factory.mktemp("minio"), patch) as site:
        yield site


@pytest.fixture
def site(installed):
    yield installed
    while installed.runs:
        workflow = installed.runs.pop().workflow
        for pod in workflow.pods:
            workflow.logs.get(pod) or print(f"--- {pod}\n{workflow.log(pod)}")
        installed.kubectl("delete", "workflow", workflow.object["metadata"]["name"], "--ignore-not-found")
    installed.wait_until_no_job()


@pytest.fixture
def folder(site):
    """A new one in the bucket."""
    return f"{site.root}/{uuid.uuid4().hex[:8]}"
