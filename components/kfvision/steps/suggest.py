"""Chooses unlabelled files to label next, and writes them, with the model's answers, for a labelling tool."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from kfvision.data.source.files import is_frame_folder
from kfvision.errors import InputError, SourceChanged, printable, saying_how_to_resume, without_secrets
from kfvision.inference.batch import Outcome, UnlabelledFiles
from kfvision.inference.bundle import REFERENCE, Bundle
from kfvision.inference.decision import Decision
from kfvision.inference.leakage import SAMPLES, dataset_of
from kfvision.inference.model import FilePath, Model, open_extra_source
from kfvision.inference.predictions import Question, Seen
from kfvision.inference.reference import Sightings
from kfvision.media.containers import KEPT_FRAMES
from kfvision.recipe.settings import Overrides
from kfvision.registry.versions import open_model
from kfvision.reports.gallery import Card, Gallery, write_gallery
from kfvision.review.cards import predicted_card
from kfvision.review.choosing import Candidate, choose
from kfvision.review.for_label_studio import LabelStudio
from kfvision.review.round import Round
from kfvision.steps import StepResult
from kfvision.storage import Entry
from kfvision.storage.records import Damaged, read_table
from kfvision.tasks.prelabeller import Prelabeller

log = logging.getLogger(__name__)

_PICTURED = 120


def suggest(
    model: str,
    data: str,
    count: int,
    output: str,
    workspace_uri: str,
    overrides: Overrides = (),
    boxes: FilePath | None = None,
    detector: Model | FilePath | None = None,
    url: str = "",
) -> StepResult:
    """`url` is where Label Studio finds the copies of the chosen files, if not at their own address."""
    if count < 1:
        raise InputError(f"--count is {count}. Give the number of files to label, such as 100.")
    labelling, opener = Round(output), partial(open_model, workspace_uri=workspace_uri)
    _check_url(url, labelling)
    with saying_how_to_resume("the same command"), opener(model) as bundle:
        prelabeller, decision = bundle.task.prelabeller(), Decision.of(bundle)
        tool = labelling.begin(prelabeller, bundle.classes)
        files = UnlabelledFiles(bundle, data, workspace_uri, overrides)
        entries = _playable(files)
        with open_extra_source(bundle, boxes, detector, opener) as extra:
            outcome = files.predict(entries, extra)
        files.check_few_are_bad(outcome)
        labelled = _labelled_keys(bundle, files)
        facts = {"files": len(files.entries), "failed": len(outcome.errors)}
        facts["labelled"] = sum(question.key in labelled for question in outcome.questions.values())
        chosen = choose(_candidates(files, outcome, labelled, prelabeller, decision), count)
        _check_are_enough(len(chosen), count, model, files)

        suggestions, cards = [], list[Card]()
        for candidate, entry, question, seen in _looked_up(chosen, files, outcome):
            if not isinstance(content := files.read(entry), bytes):
                raise SourceChanged(files.source.store.uri_of(entry.key))
            marks = prelabeller.marks(decision.apply(json.loads(seen.prediction)), json.loads(question.extra))
            # A box that was given to the model may name a class that the tool is not told of.
            marks = [one if one.label in tool.classes else one._replace(label=tool.classes[0]) for one in marks]
            score = float(f"{candidate.uncertainty:.6f}")
            copy = labelling.add(entry.key, content, bundle.task.medium, marks, score)
            suggestions.append({"path": printable(entry.key), "score": score, "copy": printable(copy)})
            if len(cards) < _PICTURED:
                cards.append(predicted_card(files, decision, entry, seen, f"uncertainty {score:.2f}"))
        written, plural = labelling.finish(url), bundle.task.medium.plural
        text = f"Chose {len(chosen):,} of the {facts['files']:,} {plural} to label in {tool.title}."
        about = (
            f"They are {plural} in {printable(files.source.store.uri)} that {model} is unsure of, and that are unlike "
            "each other."
        )
        about += f" Passed over, since its dataset holds them: {facts['labelled']:,}." * bool(facts["labelled"])
        paragraphs = [about, *(f"{at}. {step}." for at, step in enumerate(written["steps"], 1))]
        heading = "With the model's answers" + f": the first {len(cards)}" * (len(cards) < len(chosen))
        is_large = prelabeller.kind not in ("class", "tags")
        page = write_gallery(
            files.workspace, Gallery("What to label", text, "good", paragraphs, heading, cards, None, is_large)
        )
    return StepResult(
        labelling.uri, {"suggestions": suggestions, "round": written | facts | {"text": text, "page": page}}
    )


def _check_url(url: str, labelling: Round) -> None:
    if url and labelling.tool_type is not LabelStudio:
        raise InputError("--url is for Label Studio. CVAT takes the files as a zip, so leave it out.")
    if url and (not re.match(r"/|[\w-]+://", url) or without_secrets(url) != url):
        raise InputError(
            f"--url is '{without_secrets(url)}'. Give a folder's address with no password, such as "
            "https://files.example.com/round1 or '/data/local-files/?d=round1'."
        )


def _playable(files: UnlabelledFiles) -> list[Entry]:
    if folder := next(filter(is_frame_folder, files.entries), None):
        raise InputError(
            f"{printable(files.source.store.uri_of(folder.key))} is a folder of frames, which no labelling tool plays "
            "as a video. Give video files, such as MP4."
        )
    entries = [entry for entry in files.entries if not entry.key.endswith(f".{KEPT_FRAMES}")]
    if not entries:
        raise InputError(
            f"{printable(files.source.store.uri)} holds only zips of frames, which no labelling tool plays as a video. "
            "Give video files, such as MP4."
        )
    if zips := len(files.entries) - len(entries):
        log.warning("Passed over zips of frames, which no labelling tool plays as a video: %d.", zips)
    return entries


def _check_are_enough(chosen: int, count: int, model: str, files: UnlabelledFiles) -> None:
    where, medium = printable(files.source.store.uri), files.bundle.task.medium
    if not chosen:
        raise InputError(
            f"The dataset of {model} already holds each readable {medium.noun} in {where}. "
            f"Give --data a folder of {medium.plural} that have no label."
        )
    if chosen < count:
        log.warning("%s has only %d distinct %s that are new to the model.", where, chosen, medium.plural)


def _labelled_keys(bundle: Bundle, files: UnlabelledFiles) -> set[bytes]:
    """Of train, val and test. A bundle that has left its workspace knows only some of the last two."""
    keys = bundle.trained_keys()
    if bundle.store.exists(SAMPLES):
        return keys.union(read_table(bundle.store, SAMPLES, "version-samples")["key"].to_pylist())
    with suppress(Damaged):
        if dataset := dataset_of(bundle, files.workspace.store):
            return keys.union(dataset.labels()["key"].to_pylist())
    if bundle.lineage.get("dataset_id"):
        log.warning("The model's dataset is not in this workspace, so some of its val and test files may be chosen.")
    return keys.union(Sightings.read(bundle.store).keys if bundle.store.exists(REFERENCE) else ())


def _candidates(
    files: UnlabelledFiles, outcome: Outcome, labelled: set[bytes], prelabeller: Prelabeller, decision: Decision
) -> Iterator[Candidate]:
    """Copies of a file may have been given different boxes. Those of the first by path count."""
    asked = {question.key: question for _, question in sorted(outcome.questions.items(), reverse=True)}
    for question, seen in files.answers(outcome):
        if question.key not in labelled and asked[question.key] == question:
            prediction = decision.apply(json.loads(seen.prediction))
            yield Candidate(
                prelabeller.uncertainty(prediction, json.loads(question.extra)), question.key, seen.features
            )


def _looked_up(
    chosen: Sequence[Candidate], files: UnlabelledFiles, outcome: Outcome
) -> Iterator[tuple[Candidate, Entry, Question, Seen]]:
    """The predictions are read again, since a detector's are too large to keep for every candidate."""
    keys = {one.key for one in chosen}
    own = sorted((pair for pair in outcome.questions.items() if pair[1].key in keys), reverse=True)
    firsts = {question.key: (entry, question) for entry, question in own}
    seen = dict(files.answers(Outcome(dict(firsts.values()))))
    for candidate in chosen:
        entry, question = firsts[candidate.key]
        yield candidate, entry, question, seen[question]
