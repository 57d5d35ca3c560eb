"""Which version answers. It follows an alias, and a request ends with the version that it began with."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus

from kfvision.errors import KfvisionError
from kfvision.registry.check_samples import bundle_to_serve
from kfvision.registry.client import connect, shown
from kfvision.registry.versions import Registry, open_model, parse_reference, workspace_with_registry
from kfvision.server.fetching import name_and_version
from kfvision.server.metrics import Metrics
from kfvision.server.model import LoadedModel
from kfvision.server.room import Refusal

log = logging.getLogger(__name__)

_RETRY_S = 60  # each try downloads the weights

_State = tuple[int, str | None, str | None]  # a version's number, its weights and its threshold


class Follower:
    """One thread loads, follows and closes. Any may use the model."""

    def __init__(self, reference: str, workspace_uri: str, max_megapixels: int, metrics: Metrics) -> None:
        self._reference, self._workspace_uri, self._metrics = reference, workspace_uri, metrics
        self._loaded = partial(LoadedModel, max_megapixels=max_megapixels, metrics=metrics)
        self._parts = parse_reference(reference) if reference.startswith("models:") else None
        self.model: LoadedModel | None = None
        self._users, self._counting = Counter[LoadedModel](), threading.Lock()
        self._state: _State | None = None
        self._tried: tuple[_State | None, float] = None, 0.0
        self._complaint = ""

    @contextmanager
    def using(self) -> Iterator[LoadedModel]:
        with self._counting:
            if not (model := self.model):
                raise Refusal("The model is being loaded. Try again in a moment.", HTTPStatus.SERVICE_UNAVAILABLE)
            self._users[model] += 1
        try:
            yield model
        finally:
            with self._counting:
                self._users[model] -= 1

    def load(self) -> None:
        if self._parts:
            self._load_if_changed(*self._parts)
            return
        with open_model(self._reference, self._workspace_uri) as bundle:
            self._switch_to(self._loaded(bundle, *name_and_version(bundle)))

    def follow(self) -> None:
        """Look at the alias once. Whatever goes wrong, the version that answers goes on."""
        if not self._parts or not self._parts[1]:
            return
        try:
            if self._load_if_changed(*self._parts):
                self._complain("")
        except Exception as error:  # a version may name the user's own code
            self._complain(shown(error if isinstance(error, KfvisionError) else repr(error)))
        self._close_unused()

    def close(self) -> None:
        self.model = None
        self._close_unused()

    def _load_if_changed(self, name: str, alias: str | None, number: str | None) -> bool:
        """False if the version has failed to load a moment ago."""
        with connect(workspace_with_registry(self._reference, self._workspace_uri), quiet=bool(self.model)) as client:
            registry = Registry(client, name)
            version = registry.get(alias, number)
            state = version.number, version.tags.get("weights_sha256"), version.tags.get("decide.id")
            if state == self._state:
                return True
            if state == self._tried[0] and time.monotonic() < self._tried[1] + _RETRY_S:
                return False
            self._tried = state, time.monotonic()
            with bundle_to_serve(registry, version) as bundle:
                self._switch_to(self._loaded(bundle, name, version.number))
        self._state, self._tried = state, (None, 0.0)
        return True

    def _switch_to(self, model: LoadedModel) -> None:
        with self._counting:
            self.model, self._users[model] = model, 0
        self._metrics.model.info({"name": model.name, "version": str(model.version or "")})
        log.info("Serving %s.", model)

    def _close_unused(self) -> None:
        with self._counting:
            unused = [model for model, users in self._users.items() if not users and model is not self.model]
            for model in unused:
                del self._users[model]
        for model in unused:
            model.close()

    def _complain(self, cause: str) -> None:
        if cause and not self._complaint.startswith(cause[:60]):  # its end may differ with each try
            log.warning("%s cannot be followed, so %s goes on answering. %s", self._reference, self.model, cause)
        self._complaint = cause
        self._metrics.behind_alias.set(bool(cause))
