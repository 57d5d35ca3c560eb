"""What stands beside YOLO's label files: the names of the classes and joints, and where each split lies."""

import json
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from kfvision.datasets.source import Source
from kfvision.errors import InputError, printable
from kfvision.recipe.yaml_text import parse_value, tidied
from kfvision.storage import Entry
from kfvision.tasks.labels.reading import lines_of, read_bytes, read_text, text_unless_unrelated, with_suffix
from kfvision.tasks.objects.annotations import clean_name

_NAME_FILES = re.compile(r"(classes|labels|names)\.txt|.*\.(names|labels)", re.IGNORECASE)
_OWN_KEY = re.compile(r"""(^|[{,\r])[ \t]*["']?(names|kpt_shape)["']?\s*:""", re.MULTILINE | re.IGNORECASE)
_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


@dataclass
class Settings:
    origin: str = ""
    names: dict[int, str] = field(default_factory=dict)
    places: list[tuple[str, str]] = field(default_factory=list)  # a split, and a folder or list that holds it
    joints: list[str] = field(default_factory=list)
    values_per_joint: int = 3
    mirrored: list[int] = field(default_factory=list)


def is_name_file(entry: Entry) -> bool:
    return _NAME_FILES.fullmatch(posixpath.basename(entry.key)) is not None


def read_settings(source: Source) -> Settings:
    given = [entry for entry in [source.label_file] if entry and entry.key.lower().endswith((".yaml", ".yml"))]
    found = [one for entry in given or with_suffix(source, ".yaml", ".yml") if (one := _from_yaml(source, entry))]
    if not (given and found) and all(one.names for one in found):
        places = found[0].places if found else []
        found += [replace(_from_lines(source, one), places=places) for one in source.entries if is_name_file(one)]
    found = found or [one for entry in with_suffix(source, "notes.json") if (one := _from_notes(source, entry))]
    for other in found[1:]:
        if (other.names, other.places) != (found[0].names, found[0].places):
            raise InputError(
                f"In {printable(source.store.uri)}, {found[0].origin} and {other.origin} name other classes or splits. "
                "Give the right YAML file as the data, or move one away."
            )
    return found[0] if found else Settings()


def _from_yaml(source: Source, entry: Entry) -> Settings | None:
    where = printable(source.store.uri_of(entry.key))
    text = tidied(text_unless_unrelated(source, entry, read_bytes(source, entry), _OWN_KEY.search) or "")
    if not _OWN_KEY.search(text):
        return None
    content = parse_value(text, where)
    content = {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}
    try:
        settings = Settings(printable(entry.key), _numbered(content.get("names") or []))
        if shape := content.get("kpt_shape"):
            count, settings.values_per_joint = map(int, shape)
            named = content.get("kpt_names") or range(min(count, 1000))
            if isinstance(named, dict):
                named, *others = named.values()
                if any(other != named for other in others):
                    raise InputError(f"{where}: kpt_names differ between the classes. Export it as COCO keypoints.")
            settings.joints = [clean_name(str(name)) for name in named]
            settings.mirrored = [int(place) for place in content.get("flip_idx") or range(len(settings.joints))]
            is_whole = len(set(settings.joints)) == count and sorted(settings.mirrored) == list(range(count))
            if settings.values_per_joint not in (2, 3) or not is_whole:
                raise ValueError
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
    return settings


def _numbered(names: Any) -> dict[int, str]:
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
    if isinstance(names, str) or not all(isinstance(name, str) and name.strip() for _, name in pairs):
        raise ValueError
    return {int(number): clean_name(name) for number, name in pairs}


def _from_lines(source: Source, entry: Entry) -> Settings:
    every = lines_of(read_text(source, entry))
    places = [at for at, line in enumerate(every) if line]
    if len({second - first for first, second in pairwise(places)}) > 1:
        where = printable(source.store.uri_of(entry.key))
        raise InputError(
            f"{where} has a blank line among its names, which may stand for a class. Fill it, or remove it."
        )
    lines = [every[at] for at in places]
    return Settings(printable(entry.key), _numbered(lines))


def _from_notes(source: Source, entry: Entry) -> Settings | None:
    """Label Studio's."""
    text = text_unless_unrelated(source, entry, read_bytes(source, entry), lambda text: '"categories"' in text)
    with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
        categories = json.loads(text or "")["categories"]
        return Settings(printable(entry.key), _numbered({one["id"]: one["name"] for one in categories}))
    return None
