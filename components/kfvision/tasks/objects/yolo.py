"""YOLO: one text file for each image, with a line for each box, polygon or pose, in shares of the image."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from kfvision.data.labels.paths import ImagesByStem, ListedNames, split_of_folder, split_of_path
from kfvision.data.labels.reading import (
    Malformed,
    find_lists,
    lines_of,
    number,
    read_all,
    read_bytes,
    read_lists,
    read_text,
    text_of,
    text_unless_unrelated,
    with_suffix,
)
from kfvision.data.source.files import LabelledFile, Source
from kfvision.data.source.splits import SPLITS
from kfvision.errors import InputError, printable
from kfvision.media import IMAGES
from kfvision.recipe.yaml_text import parse_value, tidied
from kfvision.storage import Entry
from kfvision.system.text import ascii_in
from kfvision.tasks.objects.annotations import Annotations, Object, clean_name, extent

_NAME_FILES = re.compile(r"(classes|labels|names)\.txt|.*\.(names|labels)", re.IGNORECASE)
_OWN_KEY = re.compile(r"""(^|[{,\r])[ \t]*["']?(names|kpt_shape)["']?\s*:""", re.MULTILINE | re.IGNORECASE)
_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}

_STARTS_LIKE_A_LABEL = re.compile(r"^[^\w\n]*\d+(\.0*)?([\s,;]+-?[\d.,]+(e-?\d+)?){4}", re.MULTILINE | re.IGNORECASE)
_MOST_OVERSHOOT = 1.0  # a box may hang far out of the image; a value past this is in pixels


def read_yolo(source: Source, images: Sequence[Entry], wants_joints: bool) -> Annotations | None:
    by_stem = ImagesByStem(images)
    lists = {  # an image may be called test.jpg
        entry: split
        for entry, split in find_lists(source).items()
        if not (by_stem.nearest(entry.key) and _STARTS_LIKE_A_LABEL.search(ascii_in(read_bytes(source, entry))))
    }
    entries = [one for one in with_suffix(source, ".txt") if not _is_name_file(one) and one not in lists]
    paired = {entry: by_stem.nearest(entry.key) for entry in entries}
    texts = _read_label_folders(source, paired)
    if not texts:
        return None
    settings = _read_settings(source)
    settings.joints = settings.joints or _guess_joints(texts.values(), wants_joints)
    found = Annotations([], "YOLO text files" + (settings.origin and f", with {settings.origin}"))
    labels: dict[Entry, list[Object]] = {}
    for entry, text in texts.items():
        shown, own = printable(entry.key), paired[entry]
        if not own and not _STARTS_LIKE_A_LABEL.search(text):
            continue
        is_paired = len(own) == 1 and own[0] not in labels
        try:
            if not is_paired:
                raise Malformed("its name fits several images or label files" if own else "its image is not there")
            labels[own[0]] = _read_lines(text, settings, wants_joints)
        except Malformed as error:
            found.missing[printable(own[0].key) if is_paired else shown] = f"in {shown}, {error}"

    # By YOLO's rule, an image with no label file shows nothing. A folder with none at all is just not labelled.
    named = {image for own in paired.values() for image in own}
    labelled_folders = {posixpath.dirname(one.key) for one in labels}
    labels |= {one: [] for one in images if one not in named and posixpath.dirname(one.key) in labelled_folders}
    splits = _splits(source, settings, lists, images, found.notes)
    for image, objects in sorted(labels.items()):
        split = splits.get(image) or split_of_folder(image)
        found.files.append(LabelledFile(image, {"relative": True, "objects": objects}, split))
    outlined = [one.key for one, text in texts.items() if any(len(_words(line)) > 6 for line in lines_of(text)[:1])]
    if outlined and not settings.joints:
        found.notes.append(f"Long lines, as in {printable(outlined[0])}, count as polygons. For poses, set kpt_shape.")
    _add_classes_and_joints(found, settings, wants_joints)
    return found


@dataclass
class _YoloSettings:
    """What stands beside the label files: the names of the classes and joints, and where each split lies."""

    origin: str = ""
    names: dict[int, str] = field(default_factory=dict)
    places: list[tuple[str, str]] = field(default_factory=list)  # a split, and a folder or list that holds it
    joints: list[str] = field(default_factory=list)
    values_per_joint: int = 3
    mirrored: list[int] = field(default_factory=list)


def _is_name_file(entry: Entry) -> bool:
    return _NAME_FILES.fullmatch(posixpath.basename(entry.key)) is not None


def _read_settings(source: Source) -> _YoloSettings:
    given = []
    if source.label_file and source.label_file.key.lower().endswith((".yaml", ".yml")):
        given = [source.label_file]
    found = [one for entry in given or with_suffix(source, ".yaml", ".yml") if (one := _from_yaml(source, entry))]
    if not (given and found) and all(one.names for one in found):
        places = found[0].places if found else []
        found += [replace(_from_lines(source, one), places=places) for one in source.entries if _is_name_file(one)]
    found = found or [one for entry in with_suffix(source, "notes.json") if (one := _from_notes(source, entry))]
    for other in found[1:]:
        if (other.names, other.places) != (found[0].names, found[0].places):
            raise InputError(
                f"In {printable(source.store.uri)}, {found[0].origin} and {other.origin} name other classes or splits. "
                "Give the right YAML file as the data, or move one away."
            )
    return found[0] if found else _YoloSettings()


def _from_yaml(source: Source, entry: Entry) -> _YoloSettings | None:
    where = printable(source.store.uri_of(entry.key))
    text = tidied(text_unless_unrelated(source, entry, read_bytes(source, entry), _OWN_KEY.search) or "")
    if not _OWN_KEY.search(text):
        return None
    content = parse_value(text, where)
    content = {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}
    try:
        settings = _YoloSettings(printable(entry.key), _numbered(content.get("names") or []))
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


def _from_lines(source: Source, entry: Entry) -> _YoloSettings:
    every = lines_of(read_text(source, entry))
    places = [at for at, line in enumerate(every) if line]
    if len({second - first for first, second in pairwise(places)}) > 1:
        where = printable(source.store.uri_of(entry.key))
        raise InputError(
            f"{where} has a blank line among its names, which may stand for a class. Fill it, or remove it."
        )
    lines = [every[at] for at in places]
    return _YoloSettings(printable(entry.key), _numbered(lines))


def _from_notes(source: Source, entry: Entry) -> _YoloSettings | None:
    """Label Studio's."""
    text = text_unless_unrelated(source, entry, read_bytes(source, entry), lambda text: '"categories"' in text)
    try:
        categories = json.loads(text or "")["categories"]
        return _YoloSettings(printable(entry.key), _numbered({one["id"]: one["name"] for one in categories}))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None


def _read_label_folders(source: Source, paired: Mapping[Entry, Sequence[Entry]]) -> dict[Entry, str]:
    """The text files of each folder in which at least one has an image. Empty if none looks like a label file."""
    folders = {posixpath.dirname(entry.key) for entry, own in paired.items() if own}
    entries = [entry for entry in paired if posixpath.dirname(entry.key) in folders]
    contents = dict(zip(entries, read_all(source, entries), strict=True))
    texts = {
        entry: text_unless_unrelated(source, entry, content, _STARTS_LIKE_A_LABEL.search)
        for entry, content in contents.items()
    }
    if not any(text and _STARTS_LIKE_A_LABEL.search(text) for text in texts.values()):
        return {}
    # Among label files, one that is named after an image is a label file too, and must be readable.
    return {
        entry: text or text_of(source, entry.key, contents[entry])
        for entry, text in texts.items()
        if text or paired[entry]
    }


def _guess_joints(texts: Iterable[str], wants_joints: bool) -> list[str]:
    """Without a kpt_shape, only visibilities tell joints from polygons, and those of one line may be a coincidence."""
    after_the_box = (_words(line.partition("#")[0])[5:] for text in texts for line in lines_of(text))
    rests = [rest for rest in after_the_box if len(rest) > 1]
    lengths = Counter(len(rest) for rest in rests if _has_visibilities(rest))
    if not lengths:
        return []
    length, count = lengths.most_common(1)[0]
    is_no_polygon = length % 2 or any(word.startswith("2") for rest in rests for word in rest[2::3])
    is_pose = count > len(rests) / 2 and (wants_joints or is_no_polygon)
    return [str(joint) for joint in range(length // 3)] if is_pose else []


def _has_visibilities(words: list[str]) -> bool:
    return bool(words) and len(words) % 3 == 0 and all(re.fullmatch(r"[012]([.,]0*)?", word) for word in words[2::3])


def _words(line: str) -> list[str]:
    """Commas part the values only where nothing else does."""
    words = [word.strip(',"') for word in line.replace(";", " ").split()]
    return [word for word in (words if len(words) >= 5 else re.split(r"[\s,]+", line)) if word]


def _read_lines(text: str, settings: _YoloSettings, wants_joints: bool) -> list[Object]:
    objects = []
    for place, line in enumerate(lines_of(text), 1):
        try:
            if words := _words(line.partition("#")[0]):
                objects.append(_read_object(words, settings, wants_joints))
        except Malformed as error:
            raise Malformed(f"line {place}: {error}") from None
    return objects


def _read_object(words: list[str], settings: _YoloSettings, wants_joints: bool) -> Object:
    class_id, *values = (number(word, "a value") for word in words)
    if class_id < 0 or class_id % 1 or (settings.names and class_id not in settings.names):
        raise Malformed(f"{words[0]} is not a class of {settings.origin or 'YOLO, which counts from 0'}")
    step = settings.values_per_joint
    is_pose = bool(settings.joints) and len(values) == 4 + step * len(settings.joints)
    if settings.joints and not is_pose and (wants_joints or len(values) > 5):
        raise Malformed(
            f"it has {len(words)} values, and {len(settings.joints)} joints take {5 + step * len(settings.joints)}"
        )
    if is_pose or len(values) in (4, 5):  # a fifth is a track's id, or a score
        x, y, width, height = placed = values[:4]
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(values) >= 6 and len(values) % 2 == 0:
        placed, box = values, extent(values[::2], values[1::2])
    else:
        raise Malformed(f"it has {len(words)} values, and a box takes 5: class, x, y, width and height")
    result: Object = {"label": settings.names.get(int(class_id), str(int(class_id))), "box": box}
    if wants_joints:
        points = {name: values[4 + at * step : 4 + (at + 1) * step] for at, name in enumerate(settings.joints)}
        # With no visibility, a joint that is not labelled is at 0, 0 or below.
        seen = {name: one[2] if step == 3 else 2 * (min(one) >= 0 and max(one) > 0) for name, one in points.items()}
        result["joints"] = {
            name: [*points[name][:2], min(2, round(seen[name]) or 1)] for name in seen if seen[name] > 0
        }
        placed = placed + [value for joint in result["joints"].values() for value in joint[:2]]
    if max(placed) > 1 + _MOST_OVERSHOOT:
        raise Malformed(f"{max(placed):g} looks like pixels, and YOLO takes shares of the image, from 0 to 1")
    return result


def _splits(
    source: Source, settings: _YoloSettings, lists: dict[Entry, str], images: Sequence[Entry], notes: list[str]
) -> dict[Entry, str]:
    """The settings may be from another machine, so a place is matched by as much of its end as is there."""
    in_folders: dict[Entry, str] = {}
    named_lists, places = dict[Entry, str](), dict[str, str]()
    for split, written in sorted(settings.places, key=lambda pair: SPLITS.index(pair[0])):
        place = posixpath.normpath(written.replace("\\", "/"))
        if places.setdefault(place, split) != split:
            notes.append(
                f"{settings.origin} gives {place} for both {places[place]} and {split}. It counts as the first."
            )
            continue
        listed, inside = _at_place(place, split, source, images)
        trained = {one for one, own in in_folders.items() if own == "train"}
        if (not listed and not inside) or (split != "train" and trained and trained <= set(inside)):
            notes.append(f"{settings.origin} gives {place} for {split}, and that is not among the data.")
        else:
            named_lists |= dict.fromkeys(listed, split)
            in_folders |= dict.fromkeys(inside, split)
    chosen = named_lists or ({} if in_folders else lists)
    return in_folders | read_lists(source, chosen, ListedNames(images, IMAGES.has_suffix), notes)


def _at_place(place: str, split: str, source: Source, images: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Its lists and its images. What is left of ../test/images must not take in train/images."""
    parts = [part for part in place.split("/") if part not in ("", ".", "..")]
    for start, tail in enumerate("/".join(parts[start:]) for start in range(len(parts))):
        listed = [entry for entry in with_suffix(source, ".txt") if f"/{entry.key}".endswith(f"/{tail}")]
        inside = [one for one in images if f"/{tail}/" in f"/{one.key}"]
        if not split_of_path(tail):
            allowed = (split, None) if split == "train" or not (start and split_of_path(place)) else (split,)
            inside = [one for one in inside if split_of_folder(one) in allowed]
        if listed or inside:
            return listed, inside
    return [], []


def _add_classes_and_joints(found: Annotations, settings: _YoloSettings, wants_joints: bool) -> None:
    if not settings.names:
        found.notes.append("No data.yaml or classes.txt names the classes, so their numbers are their names.")
    used = {one["label"] for file in found.files for one in file.label["objects"]}
    found.category_ids = {name: at for at, name in settings.names.items()} or {name: int(name) for name in used}
    if wants_joints:
        found.joints, mirrored = settings.joints, settings.mirrored
        if any(mirrored[other] != joint for joint, other in enumerate(mirrored)):
            raise InputError(f"{settings.origin}: flip_idx does not swap joints in pairs. Correct it.")
        # Roboflow writes a flip_idx that swaps nothing when it has not been told.
        pairs = [(found.joints[joint], found.joints[other]) for joint, other in enumerate(mirrored) if joint < other]
        found.flip_pairs = pairs or None
