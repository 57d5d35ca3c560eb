"""Makes a model's endpoint on the cluster serve its champion."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kfvision import DEFAULT_WORKSPACE
from kfvision.errors import InputError, KfvisionError, error_of
from kfvision.launch.kubernetes.api_server import Api
from kfvision.launch.kubernetes.doctor import check_shared
from kfvision.launch.kubernetes.endpoint import INFERENCE_SERVICES, Endpoint, Pin, find_endpoint, place_of
from kfvision.launch.kubernetes.rollout import Overtaken, Rollout
from kfvision.launch.kubernetes.site import Site, default_workspace
from kfvision.registry.check_samples import COUNT, store_check_samples
from kfvision.registry.client import connect, outside_uri
from kfvision.registry.versions import CHAMPION, Registry, Version, model_name, parse_reference, workspace_with_registry
from kfvision.steps import StepResult
from kfvision.storage import open_store
from kfvision.system import webhook
from kfvision.workspace import Workspace

log = logging.getLogger(__name__)

_MOST_ROUNDS = 3


def deploy(site: Site, model: str, workspace_uri: str = "", unchecked: bool = False) -> StepResult:
    """`model` is a name. Its result's URI is the endpoint's address."""
    with _deployer(site, model_name(model), workspace_uri) as deployer:
        if unchecked:
            deployer.registry.tag(deployer.registry.get(CHAMPION), {COUNT: 0})
        return deployer.serve_champion()


def deploy_after_run(site: Site, model: str, workspace_uri: str) -> StepResult:
    """`model` is the run's version. It gets check samples even if it is held, so that `promote` needs no workspace."""
    name, alias, number = parse_reference(model)
    with _deployer(site, name, workspace_uri) as deployer:
        deployer.store_samples(deployer.registry.get(alias, number))
        if deployer.registry.champion():
            return deployer.serve_champion()
    log.info(f"'{name}' has no champion, so there is nothing to deploy.")
    return StepResult("", {"deployment": None})


def check_can_deploy(site: Site, name: str, workspace_uri: str) -> None:
    """Before a run trains."""
    Endpoint(site, name).rehearse()
    _pods_workspace(site, workspace_uri)


def move_endpoints(name: str, workspace_uri: str) -> list[dict[str, Any]]:
    """After a person has moved the alias. A model that was never deployed has none, and needs no cluster."""
    with _registry(name, workspace_uri) as registry:
        places = registry.endpoints()
    moved, failures = [], []
    for place in places:
        namespace = place.partition("/")[0]
        command = _command(workspace_uri, "deploy", name, "--namespace", namespace)
        try:
            if place_of(api := Api(namespace)) != place:  # `deploy` would act on another endpoint here
                failures.append(
                    f"Its endpoint {place} has not moved, since it is not in this cluster. Switch your kubeconfig's "
                    f"context, and then run: {command}\nIf that namespace or cluster is gone or was made anew, take "
                    f"{place} out of the model's tag kfvision.endpoints, in MLflow's pages."
                )
                continue
            if not find_endpoint(api, name):
                raise InputError("Its InferenceService has been deleted.")
            moved.append(deploy(Site.read(api), name, workspace_uri).summary["deployment"])
        except KfvisionError as error:
            failures.append(
                f"Its endpoint in the namespace '{namespace}' has not moved: {error}\n"
                f"To move it: {command}\n"
                f"If it is no longer wanted, add --remove, or take {place} out of the model's tag kfvision.endpoints."
            )
    if failures:
        raise KfvisionError("\n".join([*map(describe, moved), *failures]))
    return moved


def remove_endpoint(api: Api, model: str, workspace_uri: str = "") -> StepResult:
    """It needs no chart, which may have gone first."""
    name = model_name(model)
    with suppress(InputError):
        workspace_uri = workspace_uri or default_workspace(Site.read(api))
    with _registry(name, workspace_uri or DEFAULT_WORKSPACE) as registry:
        places, found = registry.endpoints(), find_endpoint(api, name)
        if found:
            api.delete(INFERENCE_SERVICES, found)
        if (place := place_of(api)) in places:
            registry.set_endpoints(set(places) - {place})
    return StepResult("", {"deployment": None, "removed": found is not None})


def describe(deployment: dict[str, Any]) -> str:
    return "{name} version {version} answers at {url}".format(**deployment)


def _command(workspace_uri: str, *words: str) -> str:
    option = [] if workspace_uri in ("", DEFAULT_WORKSPACE) else ["--workspace", workspace_uri]
    return shlex.join(["kfvision", *words, *option])


@contextmanager
def _registry(name: str, workspace_uri: str) -> Iterator[Registry]:
    with connect(workspace_with_registry(f"models:/{name}", workspace_uri)) as client:
        yield Registry(client, name)


@contextmanager
def _deployer(site: Site, name: str, workspace_uri: str) -> Iterator["_Deployer"]:
    workspaces = list(dict.fromkeys(filter(None, [workspace_uri, default_workspace(site)]))) or [DEFAULT_WORKSPACE]
    endpoint = Endpoint(site, name)
    endpoint.check_can_be_made()
    pods_workspace = _pods_workspace(site, workspaces[0])
    with _registry(name, workspaces[0]) as registry:
        yield _Deployer(endpoint, registry, workspaces, pods_workspace, site.run_id)


class _Deployer:
    def __init__(
        self, endpoint: Endpoint, registry: Registry, workspaces: list[str], pods_workspace: str, run_id: str
    ) -> None:
        self.registry, self._endpoint, self._run_id = registry, endpoint, run_id
        self._workspaces, self._pods_workspace = workspaces, pods_workspace

    def store_samples(self, version: Version) -> None:
        store_check_samples(self.registry, version, self._workspaces)

    def serve_champion(self) -> StepResult:
        """A run and a person may both be moving the alias."""
        for _ in range(_MOST_ROUNDS):
            self.store_samples(champion := self.registry.get(CHAMPION))
            self._remember_endpoint()
            with suppress(Overtaken):
                return self._roll_out(self.registry.get(number=str(champion.number)))  # with the samples' tag
        raise KfvisionError(
            f"Someone else keeps changing {self._endpoint}, or the champion. Deploy again when they are done."
        )

    def _remember_endpoint(self) -> None:
        """Before it is made, so that no endpoint is unknown to `rollback`."""
        self._endpoint.read()  # which refuses one that is someone else's
        if (place := place_of(self._endpoint.api)) not in (known := self.registry.endpoints()):
            self.registry.set_endpoints({*known, place})

    def _may_be_champion(self, number: int) -> bool:
        """An outage of MLflow must not end the watch over a rollout, which alone sets it back."""
        from mlflow.exceptions import MlflowException
        from requests import RequestException

        try:
            return self.registry.get(CHAMPION).number == number
        except (MlflowException, RequestException):
            return True

    def _roll_out(self, version: Version) -> StepResult:
        name, number, tags = self.registry.name, version.number, version.tags
        pin = Pin(
            number, tags.get("weights_sha256", ""), tags.get("decide.id", ""), tags[COUNT] != "0", self._pods_workspace
        )
        rollout = Rollout(self._endpoint, self._endpoint.manifest(pin), lambda: self._may_be_champion(number))
        try:
            url = rollout.run()
        except KfvisionError as error:
            others = sorted(rollout.versions_before - {str(number)})
            back = _command(self._pods_workspace, "rollback", name, "--to", *others[-1:])
            remedy = f" To make it the champion again: {back}" if others else ""
            raise error_of(error.exit_status, f"{error}{remedy}") from None
        deployment = {"url": url, "version": number, "name": name, "namespace": self._endpoint.api.namespace}
        if rollout.versions_before != {str(number)}:
            webhook.notify("deployed", describe(deployment), model=name, version=number, url=url, run=self._run_id)
        return StepResult(url, {"deployment": deployment})


def _pods_workspace(site: Site, workspace_uri: str) -> str:
    """Empty if the pods find the registry by the chart's settings."""
    if any(variable["name"] == "MLFLOW_TRACKING_URI" for variable in site.settings.env):
        if not outside_uri(Workspace(open_store(workspace_uri))):
            raise InputError(
                "An endpoint serves from the chart's MLflow, but MLFLOW_TRACKING_URI is not set here. "
                "Set it to that server."
            )
        return ""
    return check_shared(site, workspace_uri).uri
