"""Finds the labels that are probably wrong, by heads that never saw them, and writes a page."""

import logging
import math
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from kfvision.data.source.bad_share import check_missing_share
from kfvision.data.source.index import SourceIndex
from kfvision.errors import InputError, printable, saying_how_to_resume
from kfvision.inference.batch import PredictedFiles
from kfvision.inference.evaluation import read_labels_for
from kfvision.launch.starting_weights import pretrained_weights
from kfvision.media.images import UnreadableImage
from kfvision.recipe.settings import Overrides
from kfvision.registry.versions import open_model
from kfvision.reports.account import one_line
from kfvision.reports.gallery import Card, Gallery, card, write_gallery
from kfvision.review.doubts import LEAST_EXAMPLES, LIKELY, Doubts, find_doubts
from kfvision.review.items import Row, box_features, rows_of, sample_features
from kfvision.review.labelled import Labelled, labelled_samples
from kfvision.review.observer import Observer, find_observer
from kfvision.steps import StepResult
from kfvision.storage import open_store
from kfvision.tasks.reviewer import NOTHING, Reviewer, Suspect
from kfvision.workspace import Workspace

log = logging.getLogger(__name__)

_LEAST_LISTED, _LISTED_SHARE = 200, 0.1
_LEAST_SHOWN, _MOST_SHOWN = 24, 120
_FEW = 100  # labels
_NAMED, _LONGEST_LINE = 10, 120


def review(
    model: str, data: str, workspace_uri: str, overrides: Overrides = (), count: int | None = None
) -> StepResult:
    """`overrides` say how to read the data. `count` is the most suspects to list."""
    if count is not None and count < 1:
        raise InputError(f"--count is {count}. Give 1 or more, or leave it out.")
    with (
        saying_how_to_resume("the same command"),
        open_model(model, workspace_uri) as bundle,
        tempfile.TemporaryDirectory(prefix="kfvision-") as scratch,
    ):
        reviewer, workspace = bundle.task.reviewer(), Workspace.create(workspace_uri)
        reader, source, found = read_labels_for(bundle, data, overrides, workspace.source)
        check_missing_share(source, found, reader.recipe.data)
        for note in found.notes:
            log.info("%s", note)
        find = partial(pretrained_weights, workspace=workspace)
        observer = find_observer(bundle, reviewer, find, workspace.weights(), open_store(scratch))
        known = SourceIndex(workspace, source.store.uri).keys_of(source.entries, source.check_are_gone)
        files = PredictedFiles(bundle if reviewer.has_boxes else observer.bundle, workspace, source, known)
        outcome = files.predict(list(dict.fromkeys(file.entry for file in found.files)))
        samples, failed = labelled_samples(reader, found, files, outcome)

        rows = rows_of(reviewer, samples, files, outcome)
        if reviewer.has_boxes:
            features = box_features(rows, files, observer.bundle)
        else:
            features = sample_features(rows, files, outcome)
        groups = np.array([row.sample.group for row in rows], int)
        doubts = find_doubts(features, [row.item.classes for row in rows], groups, type(reviewer))
        if doubts is None:
            raise _too_few(source.store.uri, has_groups=any(file.group is not None for file in found.files))
        doubts = doubts.weighed(list(map(reviewer.odds_of, (row.item for row in rows), doubts.suggested)))

        checked, likely = int(np.isfinite(doubts.chances).sum()), int((doubts.chances > LIKELY).sum())
        count = count or max(_LEAST_LISTED, math.ceil(_LISTED_SHARE * checked), 2 * likely)
        places = np.argsort(-doubts.chances, kind="stable")[: min(count, checked)].tolist()
        result: dict[str, Any] = {
            "likely_wrong": likely,
            "checked": checked,
            "samples": len(samples),
            "failed": failed,
            "features": observer.sees,
            "agreement": round(doubts.agreement, 4),
            "baseline": round(doubts.baseline, 4),
            "reliable": doubts.agreement >= (1 + doubts.baseline) / 2,
            "rare_classes": [name for name in doubts.rare_classes if name != NOTHING],
        }
        result |= {"text": _headline(result, reviewer), "notes": _notes(result, observer, samples)}
        suspects = [_suspect(reviewer, rows[at], doubts, at) for at in places]
        result["page"] = _write_page(files, reviewer, result, [rows[at] for at in places], suspects)
    return StepResult(result["page"], {"review": result | {"suspects": suspects}})


def _too_few(uri: str, has_groups: bool) -> InputError:
    where = "in other groups" if has_groups else "in other files"
    return InputError(
        f"{printable(uri)} has too few labels to review. Each is compared with the others, so classes need "
        f"{LEAST_EXAMPLES} more examples {where}, and another class to differ from. Review it with more of your data."
    )


def _suspect(reviewer: Reviewer, row: Row, doubts: Doubts, at: int) -> Suspect:
    path, *copies = (printable(entry.key) for entry in row.sample.entries)
    suspect = {"path": path, **reviewer.suspect(row.item, doubts.suggested[at])}
    return suspect | {
        "score": round(float(doubts.chances[at]), 6),
        "copies": copies,
        "text": reviewer.describe(suspect),
    }


def _headline(result: Mapping[str, Any], reviewer: Reviewer) -> str:
    likely, things = result["likely_wrong"], "boxes and unlabelled places" if reviewer.has_boxes else "labels"
    number, verb = f"{likely:,}" if likely else "None", "look" if likely > 1 else "looks"
    text = f"{number} of {result['checked']:,} {things} {verb} wrong."
    return text if result["reliable"] else f"{text} But the review predicts these labels poorly, so it may miss many."


def _notes(result: Mapping[str, Any], observer: Observer, samples: Sequence[Labelled]) -> list[str]:
    notes = [
        f"Each label was judged by a head that did not see it, on {observer.sees}. Those heads agree with "
        f"{result['agreement']:.1%} of the labels, and a guess of the commonest with {result['baseline']:.1%}."
    ]
    if not (result["reliable"] or observer.is_pretrained):
        notes.append("For a better review, give a model that was trained from published weights.")
    if rare := result["rare_classes"]:
        names = ", ".join(rare[:_NAMED]) + (f" and {len(rare) - _NAMED:,} more" if len(rare) > _NAMED else "")
        notes.append(f"These classes have too few examples to judge their labels by, so check them yourself: {names}.")
    if result["checked"] < _FEW:
        notes.append("With so few labels, even a wrong one can score low. Look at the first suspects all the same.")
    if conflicts := [
        (one, other) for one, other in pairwise(samples) if one.key == other.key and one.label != other.label
    ]:
        paths = " and ".join(printable(one.entries[0].key) for one in conflicts[0])
        count = len({one.key for one, _ in conflicts})
        notes.append(f"Files whose identical copies have different labels: {count:,}, such as {paths}.")
    if result["failed"]:
        notes.append(f"Files that could not be reviewed: {result['failed']:,}.")
    return notes


def _write_page(
    files: PredictedFiles,
    reviewer: Reviewer,
    result: Mapping[str, Any],
    rows: Sequence[Row],
    suspects: Sequence[Suspect],
) -> str:
    def card_of(row: Row, suspect: Suspect) -> Card:
        content = files.read(row.sample.entries[0])
        picture = None if isinstance(content, UnreadableImage) else reviewer.picture(content, row.sample.label, suspect)
        return card(picture, suspect["path"], one_line(suspect["text"], _LONGEST_LINE), f"score {suspect['score']:.2f}")

    shown = min(len(suspects), _MOST_SHOWN, max(_LEAST_SHOWN, result["likely_wrong"]))
    advice = (
        f"The paths are in {printable(files.source.store.uri)}. A score estimates the chance that the label is wrong. "
        "An unusual picture can score high too, so look before you change a label."
    )
    marks = ["The box in doubt is yellow, and the label's boxes are white."] if reviewer.has_boxes else []
    is_clean = result["reliable"] and result["checked"] >= _FEW and not result["likely_wrong"]
    gallery = Gallery(
        title="Labels to check",
        headline=result["text"],
        tone="good" if is_clean else "doubtful",
        paragraphs=[*result["notes"], advice, *marks],
        heading=f"The {shown} most doubtful" if shown > 1 else "The most doubtful",
        cards=list(map(card_of, rows[:shown], suspects)),
        is_large=reviewer.has_boxes or bool(reviewer.task.timeline()),
    )
    return write_gallery(files.workspace, gallery)
