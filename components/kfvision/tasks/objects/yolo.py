"""YOLO: one text file for each image, with a line for each box, polygon or pose, in shares of the image."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from kfvision.data.labels.nearby import folder_of
from kfvision.data.labels.pairs import (
    Pairs,
    images_in,
    in_label_folders,
    pair,
    read_pairs,
    with_images,
    without_rivals,
    without_stray_pairs,
)
from kfvision.data.labels.reading import Malformed, lines_of, number, read_all, small_files, text_of, values_in
from kfvision.data.labels.shapes import around
from kfvision.data.labels.split_lists import Declared, is_named_like_a_list
from kfvision.data.labels.stems import ImagesByStem
from kfvision.data.labels.strays import are_strays, stray_words
from kfvision.data.source.files import Label, Source
from kfvision.errors import InputError, option, printable
from kfvision.storage import Entry
from kfvision.system.text import ascii_in
from kfvision.tasks.objects.annotations import Annotations, Object
from kfvision.tasks.objects.joining import join_by_class
from kfvision.tasks.objects.negatives import MissingLabels, add_negatives
from kfvision.tasks.objects.yolo_places import Places
from kfvision.tasks.objects.yolo_settings import Rulers, Settings, is_name_file, read_settings

_STARTS_LIKE_A_LABEL = re.compile(r"^[^\w\n]*\d+(\.0*)?([\s,;]+-?[\d.,]+(e-?\d+)?){4}", re.MULTILINE | re.IGNORECASE)
_MOST_OVERSHOOT = 1.0  # a box may hang far out of the image; a value past this is in pixels


def yolo_files(source: Source) -> list[Entry]:
    if source.label_file and not source.label_file.key.lower().endswith((".yaml", ".yml", ".txt")):
        return []
    return [one for one in small_files(source, ".txt") if not is_name_file(one)]


def read_yolo(
    source: Source, entries: Sequence[Entry], wants_joints: bool, missing_labels: MissingLabels
) -> Annotations | None:
    pairs, contents = _label_files(source, entries)
    if not pairs:
        return None
    found, where = Annotations([], "YOLO text files"), printable(source.store.uri)
    every = read_settings(source, sorted(pairs), found.notes)
    if not any(stray_words(place) for one in every for _, place in one.places):
        pairs = without_stray_pairs(pairs, found.notes)
    has_yaml = any(one.places for one in every)
    pairs = without_rivals(pairs, found.notes, lambda entry: _rank(entry, contents[entry], has_yaml))
    found.is_stray = are_strays(with_images(pairs)) or all(_is_scored(contents[one]) for one in pairs if contents[one])
    texts = {entry: text_of(source, entry.key, contents[entry]) for entry in pairs}

    declared = Declared(source, images_in(pairs), found.notes)
    places = Places(source, declared, pairs, found.notes)
    for one in every:
        places.look_up(one)
    rulers = Rulers(every, where, found.notes)
    places.declare(rulers.every)
    if not declared.splits:
        declared.add_lists(pairs)

    guessed = [] if any(one.joints for one in rulers.every) else _guess_joints(texts.values(), wants_joints)
    by_folder: dict[str, Settings] = {}

    def read(entry: Entry) -> Label:
        folder = folder_of(entry)
        if folder not in by_folder:
            own = rulers.of(folder, pairs[entry][0])
            by_folder[folder] = replace(own, joints=own.joints or guessed)
        return {"relative": True, "objects": _read_lines(texts[entry], by_folder[folder], wants_joints)}

    found.files = join_by_class(read_pairs(pairs, declared, read, found), where, found.notes)
    rule = "ignore" if found.is_stray and source.format == "auto" else missing_labels  # other labels may come first
    add_negatives(source, found, declared, rule, are_negatives_by_default=True)
    found.files.sort(key=lambda file: file.entry)
    _add_classes(found, list(by_folder.values()))
    if wants_joints:
        _add_joints(found, by_folder, where)
    elif not any(one.joints for one in by_folder.values()):
        outlined = (one.key for one, text in texts.items() if len(_words(text.partition("\n")[0])) > 6)
        if example := next(outlined, None):
            found.notes.append(f"Long lines, as in {printable(example)}, count as polygons. For poses, set kpt_shape.")
    return found


def _label_files(source: Source, entries: Sequence[Entry]) -> tuple[Pairs, dict[Entry, bytes]]:
    """Those that look like labels, and beside them those that are named after an image and so must be readable."""
    by_stem = ImagesByStem(source.media)
    pairs = pair(entries, lambda entry: by_stem.nearest(entry.key))
    entries = in_label_folders(pairs, pairs.get)
    contents = dict(zip(entries, read_all(source, entries), strict=True))
    like_labels = {entry for entry in entries if _STARTS_LIKE_A_LABEL.search(ascii_in(contents[entry]))}
    if not any(pairs[entry] for entry in like_labels):
        return {}, {}
    named = (one for one in entries if pairs[one] and not (is_named_like_a_list(one) and contents[one].strip()))
    entries = sorted(like_labels.union(named))
    with_words = {folder_of(entry) for entry in entries if contents[entry].strip()}

    def is_label(entry: Entry) -> bool:
        return (
            (entry in like_labels and bool(pairs[entry])) or _is_in_labels(entry) or folder_of(entry) not in with_words
        )

    return {entry: pairs[entry] for entry in in_label_folders(entries, is_label)}, contents


def _is_in_labels(entry: Entry) -> bool:
    return "/labels/" in f"/{entry.key}"


def _rank(entry: Entry, content: bytes, has_yaml: bool) -> int:
    """A data.yaml means the folder called labels."""
    return 2 * (not _is_scored(content)) + (has_yaml and _is_in_labels(entry))


def _is_scored(content: bytes) -> bool:
    """As a prediction is, in a sixth value."""
    return len(_words(ascii_in(content).partition("\n")[0])) == 6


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
    return values_in(line, fewest=5)


def _read_lines(text: str, settings: Settings, wants_joints: bool) -> list[Object]:
    objects = []
    for place, line in enumerate(lines_of(text), 1):
        try:
            if words := _words(line.partition("#")[0]):
                objects.append(_read_object(words, settings, wants_joints))
        except Malformed as error:
            raise Malformed(f"line {place}: {error}") from None
    return objects


def _read_object(words: list[str], settings: Settings, wants_joints: bool) -> Object:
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
        placed, box = values, around(zip(values[::2], values[1::2], strict=True))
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


def _add_classes(found: Annotations, used: Sequence[Settings]) -> None:
    origins = list(dict.fromkeys(one.origin for one in used if one.origin))
    found.layout += f", with {', '.join(origins[:4])}" * bool(origins)
    found.category_ids = {name: at for one in reversed(used) for at, name in one.names.items()}
    if not found.category_ids:
        found.notes.append("No data.yaml or classes.txt names the classes, so their numbers are their names.")
        found.category_ids = {one["label"]: int(one["label"]) for file in found.files for one in file.label["objects"]}


def _add_joints(found: Annotations, by_folder: Mapping[str, Settings], where: str) -> None:
    posed = {folder: one for folder, one in by_folder.items() if one.joints}
    first = next(iter(posed.values()), None)
    if first is None:
        return
    for other in posed.values():
        if set(other.joints) != set(first.joints):
            choices = (
                [f"./{key}/*.txt" for key in posed if set(posed[key].joints) != set(one.joints)]
                for one in (first, other)
            )
            raise InputError(
                f"In {where}, {first.origin} and {other.origin} have other joints. Name them alike in kpt_names, or "
                "keep the first or the second:" + "".join(f"\n  {option('data.exclude', one)}" for one in choices)
            )
    if not first.swaps_in_pairs:
        raise InputError(f"{first.origin}: flip_idx does not swap joints in pairs. Correct it.")
    # Roboflow writes a flip_idx that swaps nothing when it has not been told.
    found.joints, found.flip_pairs = first.joints, first.flip_pairs or None
