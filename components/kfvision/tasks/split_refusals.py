"""Refuses splits that allow no training or no scoring. It finds the cause, and offers only what would help."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kfvision.data.prepared.audit import Audit, KeptSample
from kfvision.data.prepared.snapshot import SnapshotFile
from kfvision.data.source.bad_share import exclusion
from kfvision.data.source.splits import SPLITS, SplitRule
from kfvision.errors import InputError, option, printable
from kfvision.tasks.protocol import Task
from kfvision.tasks.split_statistics import how_to_give_splits

_LARGER_TEST_SHARES = 0.2, 0.3, 0.4, 0.5
_NAMED_CLASSES = 5


@dataclass(frozen=True)
class Selection:
    """The files of a snapshot, and what became of them."""

    task: Task
    rule: SplitRule
    files: Sequence[SnapshotFile]
    samples: Sequence[KeptSample]
    audit: Audit
    where: str

    def paths(self) -> list[str]:
        return [printable(file.entry.key) for file, *_ in self.files]

    def classes_in(self, samples: Iterable[KeptSample]) -> set[str]:
        return {name for sample in samples for name in self.task.classes_in(sample.label)}

    def offer_to_exclude(self, condition: str, paths: Collection[str]) -> list[str]:
        exclude = exclusion(paths, self.paths(), self.task.recipe.data)
        return [f"{condition}: {exclude}"] if exclude else []


def check_splits(selection: Selection) -> None:
    sides = {split: [sample for sample in selection.samples if sample.split == split] for split in SPLITS}
    for split in ("train", "test"):
        if not sides[split]:
            # A carved test is empty by chance, unless most of the data was left out.
            is_chance = split == "test" and selection.rule.carved_share(split) and _has_kept_most(selection)
            lost = [] if is_chance else _why_lost(selection, split, _files_for(selection, split))
            cause, *remedies = lost or _why_too_few(selection, split)
            raise _refusal(selection, f"nothing is left for {split}, because {cause}", remedies)
    trained = selection.classes_in(sides["train"])
    _check_trained_classes(selection, trained)
    for split in ("test", "val"):
        present = selection.classes_in(sides[split])
        if trained and not present and split == "test":
            fault = f"nothing is labelled in the {len(sides[split]):,} test images, so no model can be scored."
        elif present and not present & trained:
            fault = f"the {split} split's classes ({_first(present)}) are none of those in train ({_first(trained)})."
        else:
            continue
        if selection.rule.carved_share(split):
            raise _refusal(selection, f"{fault} That split was carved from too few files.", _carve(selection, split))
        remedies = _rename(selection, present, trained) if present else ["Label them."]
        remedies += selection.offer_to_exclude("Or do without them", _files_for(selection, split))
        raise _refusal(selection, fault, remedies)


def note_lost_classes(selection: Selection) -> list[str]:
    """A class whose pictures are all in other classes too is seldom a class, and costs those their samples."""
    lost = _classes_lost_to_conflicts(selection)
    if not lost:
        return []
    fault = f"No sample is left of {_first(lost)}, because their pictures have another label too."
    return [" ".join([fault, *_resolve_conflicts(selection)])]


def _check_trained_classes(selection: Selection, trained: set[str]) -> None:
    """The labels have passed the task's check before. If samples were lost since, its remedy would miss the cause."""
    try:
        selection.task.check_classes(sorted(trained), f"The training split of {selection.where}")
    except InputError:
        of_other_classes = {
            printable(file.entry.key)
            for file, key, _ in selection.files
            if key and not trained.issuperset(selection.task.classes_in(file.label))
        }
        lost = _why_lost(selection, "train", of_other_classes & _files_for(selection, "train"))
        if not lost and selection.classes_in(selection.samples) == trained:
            raise
        cause, *remedies = lost or _why_too_few(selection, "train")
        having = f"only {_first(trained)}" if trained else "no class"
        raise _refusal(selection, f"train is left with {having}, because {cause}", remedies) from None


def _has_kept_most(selection: Selection) -> bool:
    return 2 * len(selection.samples) > len(selection.files)


def _refusal(selection: Selection, fault: str, remedies: list[str]) -> InputError:
    return InputError(printable("\n".join([f"In {selection.where}, {fault}", *remedies])))


def _files_for(selection: Selection, split: str) -> set[str]:
    """Also those that were left out. A file that could not be read has no key, and so is never carved."""
    return {
        printable(file.entry.key)
        for file, key, _ in selection.files
        if (key or file.given_split in ("val", "test"))
        and selection.rule.split_of(key or b"", file.given_split, file.group) == split
    }


def _why_lost(selection: Selection, split: str, own: set[str]) -> list[str]:
    """What has cost a split the most of these files, and then the remedies. Empty if none was left out."""
    audit = selection.audit
    conflicts = [one["paths"] for one in audit.conflicts if not own.isdisjoint(one["paths"])]
    leaks, bad = ([one for one in listed if one["path"] in own] for listed in (audit.leaks, audit.quarantined))
    most = max(len(conflicts), len(leaks), len(bad))
    if not most:
        return []
    if len(conflicts) == most:
        example = " and ".join(dict.fromkeys(conflicts[0][:2]))
        cause = f"pictures with different labels are left out: {len(audit.conflicts):,}, such as {example}."
        return [cause, *_resolve_conflicts(selection)]
    if len(bad) == most:
        cause = f"its files cannot be used, such as {bad[0]['path']}: {bad[0]['reason']}."
        without = selection.offer_to_exclude("Or do without them", own) if split == "test" else []
        return [cause, "Repair them, or their labels.", *without]
    if by_group := [leak for leak in leaks if "group" in leak]:
        cause = f"its groups are also in val or test, such as '{by_group[0]['group']}'."
        return [cause, "Put each group on one side.", *_ungroup(selection)]
    held_out = {printable(file.entry.key) for file, *_ in selection.files if file.given_split in ("val", "test")}
    return [
        f"its files are copies of those in val or test, such as {leaks[0]['path']} ({leaks[0]['same_as']}).",
        "Add other pictures to train on.",
        *selection.offer_to_exclude("Or do without those, and let the splits be carved", held_out),
    ]


def _why_too_few(selection: Selection, split: str) -> list[str]:
    count, groups = len(selection.samples), {sample.group for sample in selection.samples if sample.group}
    if groups:
        cause = f"a group is never parted, and the {count:,} samples have too few groups: {len(groups):,}."
        larger = _larger_test(selection) if split == "test" else []
        return [cause, how_to_give_splits(selection.task), *larger, *_ungroup(selection)]
    return [f"the samples are too few to carve the splits from: {count:,}.", *_carve(selection, split)]


def _carve(selection: Selection, split: str) -> list[str]:
    remedies = [f"Add more {selection.task.medium.plural}."]
    if split == "val":
        return [*remedies, f"Or train without val: {option('data.val_share', 0)}"]
    larger = _larger_test(selection) if split == "test" else []
    return [*remedies, *(larger or [how_to_give_splits(selection.task)])]


def _larger_test(selection: Selection) -> list[str]:
    for share in _LARGER_TEST_SHARES:
        if _is_enough(selection, replace(selection.rule, test_share=share)):
            return [f"Or carve more for test: {option('data.test_share', str(share))}"]
    return []


def _is_enough(selection: Selection, rule: SplitRule) -> bool:
    """Whether this rule would leave every class in train, and one of them in test."""
    train, test = (
        [one for one in selection.samples if rule.split_of(one.key, None, one.group) == split]
        for split in ("train", "test")
    )
    classes = selection.classes_in(selection.samples)
    return bool(
        train and test and selection.classes_in(train) == classes and (selection.classes_in(test) or not classes)
    )


def _ungroup(selection: Selection) -> list[str]:
    if "data.group_column" not in selection.task.reading_keys:
        return []
    return [f"If they are from a column that does not say which files are alike: {option('data.group_column', 'none')}"]


def _rename(selection: Selection, present: set[str], trained: set[str]) -> list[str]:
    """The remedy for a split whose classes have other names than those of train."""

    def letters(name: str) -> str:
        return "".join(filter(str.isalnum, name.casefold())).removesuffix("s")

    by_letters = {letters(name): name for name in sorted(trained)}
    alike = {name: by_letters[letters(name)] for name in sorted(present) if letters(name) in by_letters}
    return [f"Name them alike: {_merging(selection.task, alike if len(alike) == len(present) else {'OLD': 'NEW'})}"]


def _conflicting_classes(selection: Selection) -> set[frozenset[str]]:
    """The sets of classes that one picture has, where a label is a class."""
    places = {path: at for at, conflict in enumerate(selection.audit.conflicts) for path in conflict["paths"]}
    labels = [set[str]() for _ in selection.audit.conflicts]
    for file, *_ in selection.files if places else ():
        if isinstance(file.label, str) and (path := printable(file.entry.key)) in places:
            labels[places[path]].update(selection.task.classes_in(file.label))
    return {frozenset(names) for names in labels if len(names) > 1}


def _classes_lost_to_conflicts(selection: Selection) -> set[str]:
    conflicting = set[str]().union(*_conflicting_classes(selection))
    return conflicting and conflicting - selection.classes_in(selection.samples)


def _resolve_conflicts(selection: Selection) -> list[str]:
    """One class may hold copies from all others, as a folder `all` does. Or each class may have two names."""
    sets, lost = _conflicting_classes(selection), _classes_lost_to_conflicts(selection)
    counts, keys = Counter(name for names in sets for name in names), selection.task.recipe.data
    remedy = "Give each picture one label."
    if len(sets) > 1 and (everywhere := sorted(name for name in lost if counts[name] == len(sets))):
        drop = option("data.drop_classes", [*keys.drop_classes, *everywhere])
        return [remedy, f"If {_first(everywhere)} is no class: {drop}"]
    if all(count == 1 for count in counts.values()) and all(len(names - lost) <= 1 for names in sets):
        merged = {old: min(names - lost or names) for names in sets for old in names}
        merged = {old: new for old, new in sorted(merged.items()) if old != new}
        if merged and len((lost | selection.classes_in(selection.samples)) - merged.keys()) > 1:
            return [remedy, f"If these are two names of one class: {_merging(selection.task, merged)}"]
    return [remedy]


def _merging(task: Task, new_names: Mapping[str, str]) -> str:
    """With what the recipe merges already."""
    earlier = {old: new_names.get(new, new) for old, new in task.recipe.data.merge_classes.items()}
    return option("data.merge_classes", earlier | dict(new_names))


def _first(classes: Collection[str]) -> str:
    return ", ".join(f"'{name}'" for name in sorted(classes)[:_NAMED_CLASSES]) + ", …" * (len(classes) > _NAMED_CLASSES)
