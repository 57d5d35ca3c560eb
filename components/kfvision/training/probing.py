"""Before the first step: the workers compute the features that are not stored, and the first fits the last layer."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import linear

from kfvision.data.loading.batch import Batch
from kfvision.data.loading.feed import Feed
from kfvision.errors import KfvisionError, Stopped
from kfvision.identity import FEATURES_REVISION, content_id
from kfvision.inference.weights import host_tensors, weights_sha256
from kfvision.models.layers import last_layer, recording_inputs
from kfvision.training.activity import FEATURES
from kfvision.training.features import StoredFeatures
from kfvision.training.linear_head import Head, HeadFit, Labelled
from kfvision.training.validation import InferencePlan, metrics_of
from kfvision.workspace import mark_in_use

if TYPE_CHECKING:
    from kfvision.training.run import Run

_Outcome = tuple[dict[str, float], dict[str, Any]]

_FITTING, _MEET_EVERY_S = "fitting the probe", 5
_SPLITS = ("train", "val")
# They change no feature. Any other key may.
_TRAINING_SECTIONS = {"train", "optimizer", "schedule", "loss", "mix", "augment", "ema", "validation", "select"}
_TRAINING_SECTIONS |= {"early_stop"}
_TRAINING_MODEL_KEYS = {"trained_stages", "freeze", "unfreeze", "freeze_bn", "keep_bn_statistics", "zero_head"}


class Probing(ExitStack):
    """Making it forks its loading processes. Only the first worker holds the features, and only it stores them."""

    def __init__(self, run: "Run") -> None:
        super().__init__()
        self._run, self._world, self._probe = run, run.world, run.method.probe()
        self._head, self._started_at = last_layer(run.learner.model), time.monotonic()
        splits = run.dataset.splits(*_SPLITS)
        self._starts = 0, len(splits[0])  # of each split, among the features
        self._features: StoredFeatures | None = None
        self._id, missing = "", list[list[int]]()
        if self._world.is_main:
            self._id = self._features_id()
            self._features = self._read_features(np.concatenate([split.keys for split in splits]))
            missing = [np.flatnonzero(~part).tolist() for part in np.split(self._features.is_known, self._starts[1:])]
        self._plans = [
            InferencePlan(run.task, run.method, split, rows, run.settings.val_batch_size, self._world)
            for split, rows in zip(splits, self._world.gather(missing)[0], strict=True)
        ]
        self._feeds = [
            self.enter_context(closing(Feed(plan.split, plan, range(len(plan.batches)), run.loading)))
            for plan in self._plans
        ]
        self.done, self.total = 0, sum(plan.count for plan in self._plans)
        self.computing_s = 0.0

    def fit(self, should_stop: Callable[[], bool]) -> _Outcome:
        """Sets the last layer on all workers. Gives its val metrics, and facts for the training's result."""
        learner, outcome = self._run.learner, None
        learner.model.eval()
        started_at = time.monotonic()
        with self:
            for plan, start in zip(self._plans, self._starts, strict=True):
                self._compute(plan, self._feeds.pop(0), start, should_stop)  # a feed that is kept holds DALI's memory
        self.computing_s = time.monotonic() - started_at
        if self._features:
            self._features.save()
            outcome = self._fit_head(torch.from_numpy(self._features.values), should_stop)
            self._features = None
            self._world.gather((outcome, False))
        while outcome is None:  # before the next, in which a GPU's collective would wait for the fit
            outcome = self._meet(should_stop)
        self._world.copy_from_main(learner.model.state_dict().values())
        for model in list(learner.models.values())[1:]:
            model.load_state_dict(learner.model.state_dict())
        learner.enter_training_mode(learner.model)
        return outcome

    def _meet(self, should_stop: Callable[[], bool]) -> _Outcome | None:
        """The first worker comes here now and then as it fits, since a long fit outlasts a collective's timeout."""
        outcomes, stops = zip(*self._world.gather((None, should_stop())), strict=True)
        outcome: _Outcome | None = outcomes[0]
        if outcome is None and any(stops):
            raise Stopped
        return outcome

    def _features_id(self) -> str:
        run, of_head = self._run, set(self._head.state_dict(keep_vars=True).values())
        state = run.learner.model.state_dict(keep_vars=True)
        backbone = {name: one.detach() for name, one in state.items() if one not in of_head}
        keys = {name: one for name, one in run.task.recipe.result_keys().items() if name not in _TRAINING_SECTIONS}
        keys["model"] = {name: one for name, one in keys["model"].items() if name not in _TRAINING_MODEL_KEYS}
        computed_by = run.settings.loader, run.settings.precision, run.job.code_sha256
        weights = weights_sha256(host_tensors(backbone))
        return content_id(FEATURES_REVISION, weights, run.dataset.form.id, keys, computed_by)

    def _read_features(self, keys: NDArray[np.uint8]) -> StoredFeatures:
        store = self._run.folder.workspace.features(self._id)
        mark_in_use(store)
        features = StoredFeatures(store, keys, self._head.get_parameter("weight")[0].numel())
        features.read(lambda: self._world.activity.enter("reading the stored features"))
        return features

    def _compute(self, plan: InferencePlan, feed: Feed, start: int, should_stop: Callable[[], bool]) -> None:
        """In rounds of one batch for each worker. Whole rounds are saved, so a resumed run has the same batches."""
        rounds = math.ceil(plan.count / (self._run.settings.val_batch_size * self._world.size))
        self._world.activity.enter(FEATURES)
        with closing(iter(feed)) as batches:
            for inputs in islice(chain(batches, repeat(None)), rounds):
                self._world.activity.enter(FEATURES)
                mine = (inputs.row_numbers, self._features_of(*inputs.micro_batches)) if inputs else None
                shares, stops = zip(*self._world.gather((mine, should_stop())), strict=True)
                self._keep(filter(None, shares), start, is_last=any(stops))
                if any(stops):
                    raise Stopped

    def _features_of(self, batch: Batch) -> NDArray[np.float32]:
        with recording_inputs(self._head) as inputs:
            self._run.learner.predict(self._run.learner.model, batch)
        features = inputs[0].flatten(1).float().cpu().numpy()
        if not np.isfinite(features).all():
            raise KfvisionError(
                f"The starting weights give features that are not finite in {self._run.settings.precision}. "
                "Set train.precision=fp32, or check model.pretrained."
            )
        return features

    def _keep(self, shares: Iterable[tuple[list[int], NDArray[np.float32]]], start: int, is_last: bool) -> None:
        if self._features is None:
            return
        for rows, values in shares:
            self._features.add([start + row for row in rows], values)
            self.done += len(rows)
        if is_last:
            self._features.save()
        else:
            self._features.save_if_due()

    def _fit_head(self, features: torch.Tensor, should_stop: Callable[[], bool]) -> _Outcome:
        run, val_start, device = self._run, self._starts[1], self._world.device
        met_at = time.monotonic()

        def on_progress() -> None:
            nonlocal met_at
            self._world.activity.enter(_FITTING)
            if time.monotonic() - met_at >= _MEET_EVERY_S:
                self._meet(should_stop)
                met_at = time.monotonic()

        self._world.activity.enter(_FITTING)
        train = Labelled(features[:val_start], self._probe.targets(run.dataset.labels_of("train")))
        labels = list(run.dataset.labels_of("val"))
        labels = [labels[row] for row in run.val_rows]
        val = Labelled(features[val_start:][run.val_rows], self._probe.targets(labels))
        outputs = len(self._head.get_parameter("bias"))
        fit = HeadFit(train, outputs, self._probe.loss, device, on_progress)
        head = fit.best_on(val)
        self._set(head)
        logits = (linear(part, head.weight, head.bias) for part, _ in val.in_parts(device))
        predictions = chain.from_iterable(self._probe.predict(run.learner.model, part) for part in logits)
        scores = [run.task.score(prediction, label) for prediction, label in zip(predictions, labels, strict=True)]
        facts = {
            "features": self._id,
            "computed": self.total,
            "reused": len(features) - self.total,
            "inverse_penalty": head.inverse_penalty,
            "seconds": round(time.monotonic() - self._started_at, 1),
        }
        return metrics_of(run.task, run.method, run.learner.model, scores) if scores else {}, facts

    @torch.no_grad()
    def _set(self, head: Head) -> None:
        weight = self._head.get_parameter("weight")
        weight.copy_(head.weight.view_as(weight))
        self._head.get_parameter("bias").copy_(head.bias)
