"""Label Studio's JSON: the full export, JSON-MIN, and the files that it writes to a target storage."""

import base64
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from kfvision.data.labels import rounds
from kfvision.data.labels.exports import Answer, Export, Item, Tool, locate, read_json, unreadable
from kfvision.data.labels.label_studio_results import Result, read_answer
from kfvision.data.labels.nearby import below, folder_of
from kfvision.data.labels.paths import split_of_path
from kfvision.data.labels.reading import Malformed, files_that_start
from kfvision.data.source.files import Source
from kfvision.data.source.splits import split_named
from kfvision.storage import Entry
from kfvision.storage.parallel import read_each

# An export has both keys of one of these pairs near its start. Its first tasks may have no annotation.
_MARKS = (
    ("from_name", "result"),
    ("was_cancelled", "result"),
    ("annotations", "drafts"),
    ("annotations", "predictions"),
    ("annotator", "annotation_id"),
    ("original_width", "rle"),
)
_OF_THE_ANNOTATION = ("annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement")  # in JSON-MIN
_IF_ABSENT = "An export holds no images: name their folder in data.root"


class _Task(NamedTuple):
    data: dict[str, Any]
    annotations: list[dict[str, Any]]


def _starts_right(head: str) -> bool:
    return any(f'"{one}"' in head and f'"{other}"' in head for one, other in _MARKS)


def _parse(source: Source, entries: Sequence[Entry]) -> list[Export]:
    """Files that hold one task or one annotation each make one export for each folder."""
    records: dict[Entry, list[Any]] = defaultdict(list)
    first_in_folder: dict[str, Entry] = {}
    for entry, content in zip(entries, read_each(source.store, partial(_content, source), entries), strict=True):
        if isinstance(content, list):
            records[entry] = content
        else:
            records[first_in_folder.setdefault(posixpath.dirname(entry.key), entry)].append(content)
    exports = []
    for entry, listed in records.items():
        if tasks := [task for record in listed if (task := _read_task(record))]:
            is_whole = entry not in first_in_folder.values()
            split = split_of_path(posixpath.splitext(entry.key)[0] if is_whole else posixpath.dirname(entry.key))
            exports.append(Export(entry, _read_items(source, entry, tasks, split), _IF_ABSENT))
            _read_skeleton(listed[0], exports[-1])
    locate(source, exports)
    _locate_in_rounds(source, exports)
    return exports


def _locate_in_rounds(source: Source, exports: Sequence[Export]) -> None:
    """One project may hold several rounds, whose files may have the same names. An address names its round's folder."""
    copies = defaultdict(list)
    for folder in (folder_of(one) for one in source.entries if one.key.endswith(f"/{rounds.SETTINGS['label-studio']}")):
        for entry in below(folder, source.entries):
            copies[posixpath.basename(folder) + entry.key[len(folder) :]].append(entry)
    for item in (item for export in exports for item in export.items) if copies else ():
        parts = unquote(item.name).split("/")
        same = next(filter(None, (copies.get("/".join(parts[at:])) for at in range(len(parts)))), [])
        if len(same) == 1:
            item.files = same


LABEL_STUDIO = Tool(
    "label-studio", "Label Studio JSON", lambda source: files_that_start(source, _starts_right, ".json"), _parse
)


def _content(source: Source, entry: Entry) -> Any:
    try:
        return read_json(source, entry)
    except Malformed as error:
        raise unreadable(source, entry, error) from None


def _read_task(record: Any) -> _Task | None:
    """Predictions and drafts are no labels, and are never looked at."""
    match record:
        case {"data": dict(data), "annotations": list(listed)} | {"data": dict(data), "completions": list(listed)}:
            return _Task(data, [one for one in listed if isinstance(one, dict)])
        case {"task": {"data": dict(data)}, "result": list(), "was_cancelled": _}:
            return _Task(data, [record])
        case {"annotation_id": _, "annotator": _}:
            return _read_minimal(record)
        case {"id": _, "data": dict(data)}:
            return _Task(data, [])
    return None


def _read_skeleton(record: Any, export: Export) -> None:
    """Only the tasks that `kfvision suggest` wrote have one."""
    match record.get("task", record) if isinstance(record, dict) else None:
        case {"meta": {rounds.SKELETON: {"joints": list(joints), "limbs": list(limbs)}}}:
            export.joints, export.joints_are_points = list(map(str, joints)), True
            export.limbs = [(str(one[0]), str(one[1])) for one in limbs if isinstance(one, list) and len(one) == 2]


def _read_minimal(record: dict[str, Any]) -> _Task:
    """A record of JSON-MIN has the task's data, then its id, and then the values of each control under its name."""
    keys = [key for key in record if key not in _OF_THE_ANNOTATION]
    is_in_order = "id" in record and list(record).index("id") < list(record).index("annotator")
    results: list[Result] = []
    for name in keys[keys.index("id") + 1 :] if is_in_order else [key for key in keys if key != "id"]:
        for value in record[name] if isinstance(record[name], list) else [record[name]]:
            if isinstance(value, dict):  # what a full result has beside its value is inside it here
                results.append(value | {"from_name": name, "value": value})
            elif isinstance(value, str):
                results.append({"from_name": name, "value": {"choices": [value]}})
    is_labelled = record["annotation_id"] not in (None, "")
    return _Task(record, [record | {"result": results}] if is_labelled else [])


def _read_items(source: Source, entry: Entry, tasks: list[_Task], split: str | None) -> list[Item]:
    key = _key_of_files(source, entry, tasks)
    by_path = defaultdict(list)  # a file may have been imported twice, and JSON-MIN has a record for each annotator
    for task in tasks:
        if isinstance(task.data.get(key), str):
            by_path[_path_of(task.data[key])].append(task)
    items = []
    for path, same in by_path.items():
        annotations = _that_count([one for task in same for one in task.annotations])
        stated = next((str(same[0].data[name]) for name in ("split", "subset") if name in same[0].data), "")
        items.append(Item(path, [_answer(one, key) for one in annotations], split_named(stated) or split))
    return items


def _results(annotation: dict[str, Any]) -> list[Result]:
    listed = annotation.get("result")
    return [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []


def _answer(annotation: dict[str, Any], key_of_file: str) -> Answer:
    answer = read_answer(_results(annotation))
    if "annotation_id" in annotation:  # where the order of JSON-MIN's keys was lost, its data looks like choices
        answer.choices.pop(key_of_file, None)
    return answer


def _that_count(annotations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The latest first: those that are marked as the ground truth, or else all that were submitted."""
    done = [one for one in annotations if not (one.get("was_cancelled") or one.get("skipped"))]
    done = [one for one in done if one.get("last_action") != "rejected"]
    done.sort(key=lambda one: str(one.get("updated_at") or one.get("created_at") or ""), reverse=True)
    return [one for one in done if one.get("ground_truth")] or done


def _key_of_files(source: Source, entry: Entry, tasks: list[_Task]) -> str:
    """The project's settings say which of a task's data is the file, but the export does not have them."""
    noun, counts, in_lists = source.medium.noun, Counter[str](), False
    for task in tasks:
        for key, value in task.data.items():
            if isinstance(value, list) and value:
                in_lists |= isinstance(value[0], str) and source.medium.has_suffix(_path_of(value[0]))
            elif isinstance(value, str) and source.medium.has_suffix(_path_of(value)):
                counts[key] += 1
    if in_lists and not counts:
        raise unreadable(source, entry, f"a task has a list of {noun}s", f"Label one {noun} in each task")
    shown = {str(result.get("to_name")) for task in tasks for one in task.annotations for result in _results(one)}
    keys = [key for key in counts if key in shown] or [key for key in counts if key == noun] or list(counts)
    if len({tuple(posixpath.basename(_path_of(str(task.data.get(key)))) for task in tasks) for key in keys}) > 1:
        cause = f"a task has several {noun}s ({', '.join(keys)})"
        raise unreadable(source, entry, cause, f"Rename the key of the one that is labelled to '{noun}'")
    return keys[0] if keys else noun


def _path_of(address: str) -> str:
    """Without the server and the query, either of which may hold a secret."""
    if address.startswith("data:"):
        return "(a file inside the export)"
    if "?fileuri=" in address:  # a bucket's file, which the server hands on
        with suppress(ValueError):
            address = base64.urlsafe_b64decode(address.partition("?fileuri=")[2].partition("&")[0] + "==").decode()
    if "?d=" in address:  # a file on the server's own disk
        address = re.sub("%(2F|5C)", "/", address.partition("?d=")[2], flags=re.IGNORECASE)
    elif address.lower().startswith(("http:", "https:")):
        address = address.partition("?")[0]
    return re.sub(r"^[\w-]+://[^/]*", "", address.replace("\\", "/")).strip().lstrip("/")
