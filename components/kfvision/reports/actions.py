"""What a run's own numbers warn of, and what they say to do next."""

import math
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from statistics import median
from typing import Any, NamedTuple

from kfvision.data.prepared.snapshot import Snapshot
from kfvision.errors import option, printable
from kfvision.gate.bootstrap import gate_metric
from kfvision.gate.evidence import FEWEST_OF_A_CLASS
from kfvision.reports.account import one_line
from kfvision.reports.findings import Findings
from kfvision.tasks import task_from_record
from kfvision.tasks.protocol import Task
from kfvision.training.metrics import Point

MOST_ACTIONS = 3

_FAILING, _BEHIND = 0.1, 0.15  # a class's figure, and how far below the median class it is weak
_LEAST_MISSES = 2  # more than the median class would have. One is chance
_LEAST_SUSPECTS, _LEAST_SUSPECT_SHARE = 2, 0.005
_FEW_TO_LEARN, _FEW_TO_TEST = 50, 100
_STILL_RISING = 0.02  # in the last third of the training
_UNEVEN = 3
_UNUSABLE_SHARE = 0.01
_NAMED, _LONGEST_NAME = 4, 40
# A model does not hand these keys on to other data, so a command on the training's own data repeats them.
_OF_THESE_FILES = "format", "root", "text_encoding", "delimiter", "path_column", "split_column", "group_column"


class Action(NamedTuple):
    kind: str
    title: str
    text: str
    command: str | None = None


def class_figure(task: Task) -> str:
    """The name of the figure that classes are judged by, as in the gate."""
    return task.class_metric or task.main_metric


def weakest_first(task: Task, per_class: Mapping[str, Mapping[str, float]]) -> list[str]:
    """Of equal ones, that with more samples leads. Classes without the figure come last."""
    figure = class_figure(task)
    sign = -1 if figure in task.lower_is_better else 1

    def weakness(name: str) -> tuple[float, float, str]:
        one = per_class[name]
        return sign * one[figure] if figure in one else math.inf, -one.get("samples", 0), name

    return sorted(per_class, key=weakness)


@dataclass(frozen=True)
class Advisor:
    task: Task  # with the gate's keys of this run
    summary: Mapping[str, Any]  # the parts of `kfvision run --json`
    findings: Findings
    confusions: Sequence[tuple[str, str]]
    curves: Sequence[Point]
    workspace_uri: str
    snapshot: Snapshot | None

    def warnings(self) -> list[str]:
        """What makes a model unfit for use, whatever the gate said."""
        warnings, figures = [], self._class_figures
        if failing := [name for name, value in figures.items() if value < _FAILING]:
            level = f"under {_FAILING:g}" if any(figures[name] for name in failing) else "0"
            where = f"{len(failing):,} of {len(figures):,} classes" if len(figures) > 1 else "its only class"
            warnings.append(
                f"{class_figure(self.task)} is {level} for {where}: {_listed(list(map(_quoted, failing)))}."
            )
        if self._is_a_guess:
            warnings.append("It is no better than a guess that never looks at the data.")
        if self._accepts_nothing:
            warnings.append("No threshold reaches decide.precision, so it accepts no prediction.")
        return warnings

    def actions(self) -> list[Action]:
        """The most pressing first."""
        rules = (
            *(self._learn_something, self._help_weak_classes, self._decide_the_comparison, self._reach_a_precision),
            *(self._review_labels, self._train_longer, self._test_more, self._repair_files),
        )
        return list(islice((action for rule in rules for action in rule()), MOST_ACTIONS))

    def _learn_something(self) -> Iterator[Action]:
        if self._is_a_guess:
            assert self.findings.baseline
            metric = gate_metric(self.task)[0]
            text = (
                f"{metric} is {self.summary['metrics'][metric]:.4f}, and a guess that never looks at the data gets "
                f"{self.findings.baseline[metric]:.4f}. See in the preview that the labels fit the pictures. If they "
                "do, train longer, or start from pretrained weights."
            )
            yield Action("no_better_than_baseline", "Find out why it has learnt nothing.", text)

    def _help_weak_classes(self) -> Iterator[Action]:
        """Those with little data need more. For the others, more of the same is not the first remedy."""
        trained = {name: one["train"] for name, one in self._class_splits.items()}
        usual = median(trained.values()) if trained else 0
        weak = self._weak_classes()
        scarce = [name for name in weak if trained.get(name, math.inf) < max(_FEW_TO_LEARN, usual / 2)]
        if scarce:
            text = self._describe(scarce, trained)
            if usual > max(trained[name] for name in scarce):
                text += f" The median class has {usual:,.0f}."
            if self.task.balanced_metric and self.task.recipe.train.balance == "none":
                is_uneven = max(trained.values()) >= _UNEVEN * max(1, min(trained.values()))
                text += " Until there are more, train.balance=classes makes the rare ones count more." * is_uneven
            text += " To choose among unlabelled files, name their folder here:"
            words = "--data", "UNLABELLED", "--count", "100", "--output", "to-label.json"
            title = f"Label more of the weakest class{'es' * (len(scarce) > 1)}."
            yield Action("more_data", title, text, self._command("suggest", *words))
        if (others := [name for name in weak if name not in scarce]) and not self._is_a_guess:
            text, mistakes = self._describe(others, trained), Counter(self.confusions)
            pairs = [(count, guess) for (true, guess), count in mistakes.items() if true == others[0] != guess]
            if pairs:
                count, guess = max(pairs)
                text += (
                    f" {_quoted(others[0])} is most often taken for {_quoted(guess)}, {count:,} times. See whether "
                    "their labels are kept apart. If the difference does not matter, join them with data.merge_classes."
                )
            else:
                text += (
                    " See whether they are labelled consistently, and whether data.size is large enough to show them."
                )
            yield Action(
                "weak_classes", f"Look at {'classes that lag' if len(others) > 1 else 'a class that lags'}.", text
            )

    def _decide_the_comparison(self) -> Iterator[Action]:
        compared, needed = self.findings.compared, self.findings.needed
        if compared is not None and needed is not None and self._is_undecided:
            text = (
                f"The comparison with the champion rests on {compared:,}, and it takes about {needed:,} or more to "
                "decide it. They must be new files, since samples that either model has trained on do not count."
            )
            if share := self._test_share:
                more = math.ceil((needed - compared) / share)
                text += f" Test gets {100 * share:g}% of the files, so that means about {more:,} more labelled ones."
            yield Action("small_test", "Add test samples.", text)

    def _reach_a_precision(self) -> Iterator[Action]:
        if self._accepts_nothing:
            yield Action("no_threshold", "Get a threshold.", self.summary["decision"]["note"])

    def _review_labels(self) -> Iterator[Action]:
        dataset, suspects, judged = self.summary["dataset"], self.findings.suspects, self.findings.judged
        said = []
        if suspects >= max(_LEAST_SUSPECTS, _LEAST_SUSPECT_SHARE * judged) and not self._is_a_guess:
            said.append(
                f"In {suspects:,} of {judged:,} test samples, the model contradicts the label, and is surer than in "
                "half of its right answers. There the label is often at fault."
            )
        if copies := len(dataset["conflicts"]) + sum(not one["same_label"] for one in dataset["near_duplicates"]):
            said.append(f"Pictures that are in the data twice with different labels: {copies:,}.")
        if not said:
            return
        if type(self.task).reviewer is Task.reviewer:
            yield Action("suspect_labels", "Check the labels.", " ".join([*said, "The report shows such files."]))
        else:
            text = " ".join([*said, "To list the likeliest mistakes, in train too:"])
            yield Action("suspect_labels", "Check the labels.", text, self._command("review", *self._data_options()))

    def _train_longer(self) -> Iterator[Action]:
        metric, steps, train = self.task.main_metric, self.summary["training"]["steps"], self.task.recipe.train
        series = [(point["step"], point[f"val_{metric}"]) for point in self.curves if f"val_{metric}" in point]
        earlier = [value for step, value in series if 0 < step <= steps * 2 / 3]
        if not earlier or self._is_a_guess or self.summary["training"].get("stopped_early"):
            return
        last, samples = series[-1][1], self.summary["training"].get("val_metrics", {}).get("samples") or 1
        is_best = last >= max(value for _, value in series)
        if is_best and 0 <= last <= 1 and last - max(earlier) >= max(_STILL_RISING, _LEAST_MISSES / samples):
            written = task_from_record(self.snapshot.recipe).recipe.train if self.snapshot else train
            key = "max_steps" if train.max_steps == steps else "epochs"
            key = "time_budget_minutes" if written.time_budget_minutes and key == "max_steps" else key
            text = (
                f"On val, {metric} still rose from {max(earlier):.3f} to {last:.3f} in the last third of the "
                f"{steps:,} steps. Raise train.{key}."
            )
            yield Action("train_longer", "Train longer.", text)

    def _test_more(self) -> Iterator[Action]:
        if self._is_undecided:
            return
        groups, samples, said = self.findings.groups, self.summary["evaluation"]["samples"], []
        if not samples:
            said.append("The model has met every test sample in training, so nothing shows how well it works.")
        elif groups < _FEW_TO_TEST:
            size = f"{samples:,} samples" + f" in {groups:,} groups" * (groups < samples)
            error = min(1, 1 / math.sqrt(groups))  # two standard errors, at most
            said.append(f"A share that is measured on {size} can be off by up to {error:.2f}.")
        if rare := sorted(name for name, one in self._class_splits.items() if one["test"] < FEWEST_OF_A_CLASS):
            names = _listed(list(map(_quoted, rare)))
            said.append(f"With under {FEWEST_OF_A_CLASS} in test, these classes cannot be judged: {names}.")
        if said:
            yield Action("small_test", "Add test samples.", " ".join(said))

    def _repair_files(self) -> Iterator[Action]:
        dataset = self.summary["dataset"]
        bad = dataset["quarantined"]
        if bad and len(bad) >= _UNUSABLE_SHARE * (len(bad) + sum(dataset["splits"].values())):
            example = one_line(f"{bad[0]['path']} ({bad[0]['reason']})", 200)
            yield Action("bad_files", "Repair the unusable files.", f"Left out: {len(bad):,}, such as {example}.")

    @cached_property
    def _class_figures(self) -> dict[str, float]:
        """The weakest first. There are none unless they are shares, for which higher is better."""
        figure, per_class = class_figure(self.task), self.summary["per_class"]
        figures = {
            one: per_class[one][figure] for one in weakest_first(self.task, per_class) if figure in per_class[one]
        }
        are_shares = figure not in self.task.lower_is_better and all(0 <= value <= 1 for value in figures.values())
        return figures if are_shares else {}

    def _weak_classes(self) -> list[str]:
        figures, per_class = self._class_figures, self.summary["per_class"]
        usual = median(figures.values()) if figures else 0

        def is_behind(name: str) -> bool:
            gap = usual - figures[name]
            return bool(gap >= _BEHIND and gap * per_class[name].get("samples", math.inf) >= _LEAST_MISSES)

        return [name for name, value in figures.items() if value < _FAILING or is_behind(name)]

    def _describe(self, names: Sequence[str], trained: Mapping[str, int]) -> str:
        figure, figures = class_figure(self.task), self._class_figures
        counts = {name: f", {trained[name]:,} in train" if name in trained else "" for name in names}
        described = [f"{_quoted(name)} ({figure} {figures[name]:.2f}{counts[name]})" for name in names]
        return f"They are {_listed(described)}." if len(names) > 1 else f"It is {described[0]}."

    @property
    def _class_splits(self) -> Mapping[str, Mapping[str, int]]:
        return dict(self.summary["dataset"].get("class_splits", {}))

    @property
    def _is_a_guess(self) -> bool:
        (metric, sign), ours, theirs = gate_metric(self.task), self.summary["metrics"], self.findings.baseline or {}
        return metric in ours and metric in theirs and bool(round(sign * (ours[metric] - theirs[metric]), 9) <= 0)

    @property
    def _is_undecided(self) -> bool:
        """A person may have promoted it since the gate could not decide."""
        return self.findings.needed is not None and not self.summary["gate"]["promoted"]

    @property
    def _accepts_nothing(self) -> bool:
        return bool(self.summary["decision"]) and self.summary["decision"]["threshold"] is None

    @property
    def _test_share(self) -> float:
        return self.snapshot.split_rule.carved_share("test") if self.snapshot else 0

    def _data_options(self) -> list[str]:
        if self.snapshot is None:
            return ["--data", "DATA"]
        keys = task_from_record(self.snapshot.recipe).recipe.data.model_dump(mode="json", exclude_defaults=True)
        options = (option(f"data.{name}", keys[name]) for name in _OF_THESE_FILES if name in keys)
        return ["--data", self.snapshot.data_uri or self.snapshot.source_uri, *shlex.split(" ".join(options))]

    def _command(self, verb: str, *options: str) -> str:
        model = "models:/{name}/{version}".format(**self.summary["model"])
        return printable(shlex.join(["kfvision", verb, model, *options, "--workspace", self.workspace_uri]))


def _quoted(name: str) -> str:
    return f"'{one_line(name, _LONGEST_NAME)}'"


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items[:_NAMED]) + f" and {len(items) - _NAMED:,} more" * (len(items) > _NAMED)
