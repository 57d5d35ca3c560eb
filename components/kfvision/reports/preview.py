"""Writes the preview: one HTML file with what prepare understood, and samples of each class and split.

It is named by all that it shows. So unchanged data finds its page and draws nothing, and no page is ever out of date.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kfvision import __version__
from kfvision.data.prepared.audit import KeptSample
from kfvision.data.prepared.shards import Stored
from kfvision.data.prepared.snapshot import Snapshot
from kfvision.data.source.splits import SPLITS
from kfvision.identity import content_id
from kfvision.reports.account import counts_objects, describe_dataset, one_line, telling_classes
from kfvision.reports.label_pictures import LONGEST_TEXT, draw_samples, is_shown_large
from kfvision.system import user_code
from kfvision.tasks.protocol import Task
from kfvision.workspace import mark_in_use

log = logging.getLogger(__name__)

_FILE = "preview.html"
_MOST_SMALL_PICTURES, _MOST_LARGE_PICTURES = 120, 48
_MOST_IN_A_CELL = 3
_LISTED_CLASSES, _LONGEST_VALUE = 1000, 1000


class _Cell(NamedTuple):
    split: str
    size: int
    samples: list[KeptSample]


class _Row(NamedTuple):
    name: str | None  # None for the samples without a class
    cells: list[_Cell]


def write_preview(
    snapshot: Snapshot,
    task: Task,
    dataset: Mapping[str, Any],
    samples: Sequence[KeptSample],
    pixels: Mapping[bytes, Stored | str],
) -> str:
    """Gives the page's URI. `dataset` is that part of the JSON output, and the samples are sorted by key."""
    rows = _choose_rows(task, dataset, samples)
    listed = telling_classes(dataset, _LISTED_CLASSES)
    content = {
        "source": one_line(snapshot.source_uri, LONGEST_TEXT),
        "dataset_id": dataset["id"],
        "topics": describe_dataset(dataset),
        "defined": [
            (key, one_line(json.dumps(value, ensure_ascii=False), _LONGEST_VALUE))
            for key, value in dataset["defined"].items()
            if value
        ],
        "counts_objects": counts_objects(dataset),
        "class_count": len(dataset["classes"]),
        "classes": [(one_line(name, LONGEST_TEXT), dataset["class_splits"][name]) for name in listed],
    }
    shown = {sample.key: sample for row in rows for cell in row.cells for sample in cell.samples}
    # The dataset's id holds the pixels and the labels. The rest is what else a picture or its caption follows from.
    code = user_code.is_import_path(task.recipe.task) and user_code.source_sha256([task.recipe.task])
    page_id = content_id(__version__, code, snapshot.recipe["data"], content, [one.path for one in shown.values()])

    store = snapshot.workspace.preview(page_id)
    if not store.exists(_FILE):
        from kfvision.reports.rendering import template  # slow to load, and unchanged data does without

        pictures = draw_samples(task, snapshot, list(shown.values()), pixels)
        if faults := [one for one in pictures.values() if one.fault]:
            first = faults[0]
            log.warning(
                "Samples that the preview cannot draw: %d, such as %s. %s", len(faults), first.path, first.fault
            )
        if not all(one.jpeg_base64 for one in pictures.values()):  # the next prepare mends the shard, and draws again
            store = snapshot.workspace.preview(content_id(page_id, "incomplete"))
        page = template("preview.html.j2").render(content, rows=rows, pictures=pictures, is_large=is_shown_large(task))
        store.write(_FILE, page.encode())
    mark_in_use(store)
    return store.uri_of(_FILE)


def _choose_rows(task: Task, dataset: Mapping[str, Any], samples: Sequence[KeptSample]) -> list[_Row]:
    """Keys are hashes, so the first samples are a fair draw, and mostly stay the same as the data grows."""
    most_rows = (_MOST_LARGE_PICTURES if is_shown_large(task) else _MOST_SMALL_PICTURES) // len(SPLITS)
    classless = dataset["negatives"] if dataset["classes"] else dataset["splits"]
    counts: dict[str | None, Mapping[str, int]] = {None: classless} if any(classless.values()) else {}
    names = telling_classes(dataset, most_rows - len(counts))
    counts = {**{name: dataset["class_splits"][name] for name in names}, **counts}
    in_a_cell = min(_MOST_IN_A_CELL, most_rows // len(counts))

    candidates: dict[tuple[str | None, str], list[KeptSample]] = defaultdict(list)
    for sample in samples:
        for name in set(task.classes_in(sample.label)) or [None]:
            if name in counts and len(candidates[name, sample.split]) < most_rows:
                candidates[name, sample.split].append(sample)

    rows, taken = [], set[bytes]()
    for name, by_split in counts.items():
        cells = []
        for split in filter(dataset["splits"].get, SPLITS):
            # A sample may hold several classes. One that no earlier row shows goes first.
            chosen = sorted(candidates[name, split], key=lambda sample: sample.key in taken)[:in_a_cell]
            taken.update(sample.key for sample in chosen)
            cells.append(_Cell(split, by_split[split], chosen))
        rows.append(_Row(None if name is None else one_line(name, LONGEST_TEXT), cells))
    return rows
