"""YOLO's data.yaml and lists of classes. Each rules the label files nearest to it."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from kfvision.data.labels.nearby import excluding, folder_of, home_of, upwards
from kfvision.data.labels.reading import lines_of, read_bytes, read_text, text_unless_unrelated, with_suffix
from kfvision.data.labels.strays import stray_words
from kfvision.data.source.files import Source
from kfvision.errors import InputError, printable
from kfvision.recipe.yaml_text import parse_value, tidied
from kfvision.storage import Entry
from kfvision.tasks.objects.annotations import clean_name

_NAME_FILES = re.compile(r"(classes|labels|names|_classes)\.txt|.*\.(names|labels)", re.IGNORECASE)
_USUAL_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names")
_OWN_KEY = re.compile(r"""(^|[{,\r])[ \t]*["']?(names|kpt_shape|nc)["']?\s*:""", re.MULTILINE | re.IGNORECASE)
_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


@dataclass(eq=False)
class Settings:
    entry: Entry
    names: dict[int, str] = field(default_factory=dict)
    places: list[tuple[str, str]] = field(default_factory=list)  # a split, and a folder or list that holds it
    path: str = ""  # where the places start
    joints: list[str] = field(default_factory=list)
    values_per_joint: int = 3
    flip_pairs: list[tuple[str, str]] = field(default_factory=list)
    swaps_in_pairs: bool = True
    home: str = ""  # the nearest folder above it that has label files
    images: set[Entry] = field(default_factory=set)  # those in its places, once they are looked up

    @property
    def origin(self) -> str:
        return printable(self.entry.key)

    @property
    def is_yaml(self) -> bool:
        return self.entry.key.lower().endswith((".yaml", ".yml"))

    @property
    def standing(self) -> tuple[bool, bool]:
        """One right above the labels beats one in a folder aside, and one whose places are there beats any other."""
        return folder_of(self.entry) == self.home, bool(self.images)


NO_SETTINGS = Settings(Entry("", 0, ""))


def is_name_file(entry: Entry) -> bool:
    return _NAME_FILES.fullmatch(posixpath.basename(entry.key)) is not None


def read_settings(source: Source, label_files: Sequence[Entry], notes: list[str]) -> list[Settings]:
    """A YAML file that is given as the data rules alone. A faulty file stops the run if it may be the data's own."""
    given = source.label_file
    own = _from_yaml(source, given) if given and not given.key.lower().endswith(".txt") else None
    readers = {} if own else dict.fromkeys(with_suffix(source, ".yaml", ".yml"), _from_yaml)
    if not (own and own.names):
        readers |= {one: _from_lines for one in source.entries if is_name_file(one)}
        listed = {folder_of(one) for one in readers if is_name_file(one)}
        readers |= {one: _from_notes for one in with_suffix(source, "notes.json") if folder_of(one) not in listed}
    least = min(stray_words(folder_of(entry)) for entry in label_files)
    every, faults = [own] if own else [], {}
    for entry, read in readers.items():
        try:
            if stray_words(folder_of(entry)) <= least and (settings := read(source, entry)):
                every.append(replace(settings, home=home_of(entry, label_files)))
        except InputError as error:
            faults[entry] = error
    covered = {folder for one in every if one.names for folder in upwards(one.home)}
    for entry, fault in faults.items():
        if posixpath.basename(entry.key) in _USUAL_NAMES or home_of(entry, label_files) not in covered:
            raise fault
        notes.append(f"Ignored {printable(entry.key)}, which cannot be read as YOLO's settings.")
    return every


class Rulers:
    """Finds the settings of each folder of label files, once the places of all have been looked up."""

    def __init__(self, every: Sequence[Settings], where: str, notes: list[str]) -> None:
        self._where, self._notes = where, notes
        self._by_home: dict[str, list[Settings]] = defaultdict(list)
        for one in every:
            self._by_home[one.home].append(one)
        for home, own in self._by_home.items():
            self._by_home[home] = _best(own)
        self.every = [one for own in self._by_home.values() for one in own]

    def of(self, folder: str, image: Entry | None) -> Settings:
        """`image` is one that the folder labels."""
        above = [one for home in upwards(folder) for one in self._by_home.get(home, ())]
        named = [one for one in above if one.names]
        if named:  # a data.yaml further up must agree if it declares these very images
            rulers = [one for one in named if one.home == named[0].home or image in one.images]
        else:
            rulers = [one for one in self.every if one.names]
        names = self._agreed_names(rulers, folder, is_borrowed=not named)
        posed = next((one for one in (*rulers, *above) if one.joints), NO_SETTINGS)
        return replace(posed, entry=rulers[0].entry, names=names) if rulers else posed

    def _agreed_names(self, rulers: Sequence[Settings], folder: str, is_borrowed: bool) -> dict[int, str]:
        """One list may be longer than another, since labelling tools add to theirs as classes come."""
        names: dict[int, str] = {}
        for one in rulers:
            if any(names.setdefault(number, name) != name for number, name in one.names.items()):
                raise self._disagreement(rulers, one, printable(folder or "."), is_borrowed)
        if rulers and is_borrowed:
            self._notes.append(f"{printable(folder)}/ has no list of classes, so {rulers[0].origin} names them.")
        return names

    def _disagreement(self, rulers: Sequence[Settings], second: Settings, folder: str, is_borrowed: bool) -> InputError:
        first = next(one for one in rulers if _clash(one, second) is not None)
        number = _clash(first, second) or 0
        cause = (
            f"In {self._where}, {first.origin} and {second.origin} name other classes for the labels in {folder}/: "
            f"{number} is '{first.names[number]}' in the first, and '{second.names[number]}' in the second."
        )
        if is_borrowed:  # each is right for labels of its own
            return InputError(f"{cause} Put the list that these labels were written for into {folder}/.")
        choices = [
            f"\n  {one.origin}: {excluding(other.origin for other in rulers if _clash(one, other) is not None)}"
            for one in (first, second)
        ]
        return InputError(f"{cause} Say which the labels were written for:{''.join(choices)}")


def _best(own: Sequence[Settings]) -> list[Settings]:
    """Of those with one home. Beside a data.yaml that declares the data, a list of other words is unrelated."""
    yamls = [one for one in own if one.is_yaml]
    highest = max((one.standing for one in yamls), default=(False, False))
    yamls = [one for one in yamls if one.standing == highest]
    words = {name for one in yamls for name in one.names.values()}
    lists = [one for one in own if not one.is_yaml]
    if all(highest) and words:
        lists = [one for one in lists if not words.isdisjoint(one.names.values())]
    best = [*yamls, *lists]
    return [one for one in best if any(one.standing)] if any(any(one.standing) and one.names for one in best) else best


def _clash(first: Settings, second: Settings) -> int | None:
    return next((number for number, name in first.names.items() if second.names.get(number, name) != name), None)


def _from_yaml(source: Source, entry: Entry) -> Settings | None:
    where = printable(source.store.uri_of(entry.key))
    text = tidied(text_unless_unrelated(source, entry, read_bytes(source, entry), _OWN_KEY.search) or "")
    content = parse_value(text, where) if _OWN_KEY.search(text) else None
    content = {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}
    try:
        settings = Settings(entry, _numbered(content.get("names") or []), path=str(content.get("path") or ""))
        if content.get("kpt_shape"):
            _read_joints(content, settings, where)
    except (ValueError, TypeError):
        raise InputError(
            f"{where}: `names` must list the classes, `kpt_shape` be like [17, 3], and `kpt_names` and `flip_idx` "
            "have each joint once. Correct it."
        ) from None
    if "nc" in content and settings.names and str(content["nc"]) != str(len(settings.names)):
        raise InputError(f"{where}: nc is {content['nc']}, but there are {len(settings.names)} names. Correct one.")
    for key, split in _SPLIT_KEYS.items():
        places = content.get(key) or []
        settings.places += [(split, str(place)) for place in (places if isinstance(places, list) else [places])]
    return settings if settings.names or settings.joints or ("nc" in content and settings.places) else None


def _read_joints(content: dict[str, Any], settings: Settings, where: str) -> None:
    count, settings.values_per_joint = map(int, content["kpt_shape"])
    named = content.get("kpt_names") or range(min(count, 1000))
    if isinstance(named, dict):
        named, *others = named.values()
        if any(other != named for other in others):
            raise InputError(f"{where}: kpt_names differ between the classes. Export it as COCO keypoints.")
    joints = settings.joints = [clean_name(str(name)) for name in named]
    mirrored = [int(place) for place in content.get("flip_idx") or range(len(joints))]
    if settings.values_per_joint not in (2, 3) or len(set(joints)) != count or sorted(mirrored) != list(range(count)):
        raise ValueError
    settings.flip_pairs = [(joints[joint], joints[other]) for joint, other in enumerate(mirrored) if joint < other]
    settings.swaps_in_pairs = all(mirrored[other] == joint for joint, other in enumerate(mirrored))


def _numbered(names: Any) -> dict[int, str]:
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
    if isinstance(names, str) or not all(isinstance(name, str) and name.strip() for _, name in pairs):
        raise ValueError
    return {int(number): clean_name(name) for number, name in pairs}


def _from_lines(source: Source, entry: Entry) -> Settings | None:
    every = lines_of(read_text(source, entry))
    places = [at for at, line in enumerate(every) if line]
    if len({second - first for first, second in pairwise(places)}) > 1:
        where = printable(source.store.uri_of(entry.key))
        raise InputError(
            f"{where} has a blank line among its names, which may stand for a class. Fill it, or remove it."
        )
    return Settings(entry, _numbered([every[at] for at in places])) if places else None


def _from_notes(source: Source, entry: Entry) -> Settings | None:
    """Label Studio's."""
    text = text_unless_unrelated(source, entry, read_bytes(source, entry), lambda text: '"categories"' in text)
    try:
        return Settings(entry, _numbered({one["id"]: one["name"] for one in json.loads(text or "")["categories"]}))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
