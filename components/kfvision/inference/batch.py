"""Predicts a folder, archive or bucket of unlabelled files. Only what is new to the model is read and predicted."""

import logging
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from kfvision import progress
from kfvision.data.source.bad_share import check_bad_share
from kfvision.data.source.files import LABEL_SUFFIXES, Source, list_source, read_file
from kfvision.data.source.index import SourceIndex
from kfvision.data.source.scope import without
from kfvision.errors import InputError, KfvisionError, SourceChanged, printable
from kfvision.identity import sample_key
from kfvision.inference.bundle import Bundle
from kfvision.inference.model import ExtraSource
from kfvision.inference.predictions import Question, Seen, StoredPredictions
from kfvision.media import Medium
from kfvision.media.images import UnreadableImage
from kfvision.recipe.schema import DataSection
from kfvision.recipe.settings import Overrides, check_settings, override_settings, stored_settings
from kfvision.storage import Entry, open_store
from kfvision.storage.parallel import CONNECTIONS, in_order
from kfvision.workspace import Workspace

log = logging.getLogger(__name__)

_KEYS = ("data", "max_bad"), ("data", "exclude")
_INDEX_EVERY_S = 15
_BYTES_READ_AHEAD, _LOCAL_READERS = 256 * 2**20, 4


@dataclass
class Outcome:
    """Each file is in `questions` or in `errors`."""

    questions: dict[Entry, Question] = field(default_factory=dict)  # under which its prediction is stored
    errors: dict[Entry, str] = field(default_factory=dict)
    reused: int = 0  # the files whose prediction was stored before

    @property
    def counts(self) -> dict[str, int]:
        return {"predicted": len(self.questions) - self.reused, "failed": len(self.errors), "reused": self.reused}


class PredictedFiles:
    """A listing, and a model's predictions for files in it. `known` has the keys of those that were read before."""

    def __init__(self, bundle: Bundle, workspace: Workspace, source: Source, known: dict[Entry, bytes]) -> None:
        self.bundle, self.workspace, self.source, self.known = bundle, workspace, source, known
        self.stored = StoredPredictions(workspace, bundle)
        self._index = SourceIndex(workspace, source.store.uri)

    def read(self, entry: Entry) -> bytes | UnreadableImage:
        try:
            return read_file(self.source.store, entry)
        except SourceChanged:
            return UnreadableImage("the file was changed or removed after it was listed")

    def predict(self, entries: Sequence[Entry], extra: ExtraSource | None = None) -> Outcome:
        """Afterwards, the prediction of each readable one is stored."""
        known, outcome, pending = self.known, Outcome(), []
        stored = self.stored.answered(known[entry] for entry in entries if entry in known)
        for entry in entries:
            if not extra and entry in known and (question := Question.about(known[entry])) in stored:
                outcome.questions[entry] = question
            else:
                pending.append(entry)
        outcome.reused = len(outcome.questions)
        refused: dict[Question, str] = {}
        bar = progress.Bar("Predicting", len(entries), self.bundle.task.medium.plural, outcome.reused)

        def new_files() -> Iterator[tuple[Question, bytes]]:
            asked = set()
            for entry, content, key in self._read_all(pending):
                if isinstance(content, UnreadableImage):
                    outcome.errors[entry] = str(content)
                else:
                    value = extra.find(self.source.store.uri_of(entry.key), content) if extra else None
                    outcome.questions[entry] = question = Question.about(key, value)
                    outcome.reused += question in stored
                    if question not in stored and question not in asked:
                        asked.add(question)
                        yield question, content
                        continue
                bar.advance()

        with bar, closing(self.stored.predict(new_files())) as answers:
            for question, answer in answers:
                if isinstance(answer, UnreadableImage):
                    refused[question] = str(answer)
                bar.advance()
        for entry in [entry for entry, question in outcome.questions.items() if question in refused]:
            outcome.errors[entry] = refused[outcome.questions.pop(entry)]
        return outcome

    def answers(self, outcome: Outcome) -> Iterator[tuple[Question, Seen]]:
        """Each of the outcome's questions once, in no set order."""
        lacking = len(set(outcome.questions.values()))
        for answer in self.stored.scan(outcome.questions.values()):
            lacking -= 1
            yield answer
        if lacking:
            raise KfvisionError(
                f"{lacking:,} predictions in {self.stored.store.uri} were deleted or damaged during this run. "
                "Run again, which makes them anew."
            )

    def _read_all(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, bytes | UnreadableImage, bytes]]:
        """With each file's key, which it adds to the index, so that the file need not be read next time."""

        def read(entry: Entry) -> tuple[Entry, bytes | UnreadableImage, bytes]:
            content = self.read(entry)
            return entry, content, sample_key(content) if isinstance(content, bytes) else b""

        usual_size = sum(entry.size for entry in entries) // max(1, len(entries))
        readers = _LOCAL_READERS if self.source.store.is_local else CONNECTIONS
        readers = max(1, min(readers, _BYTES_READ_AHEAD // max(1, usual_size)))
        news, added_at = list[tuple[Entry, bytes]](), time.monotonic()
        for entry, content, key in in_order(read, entries, readers):
            if key and entry not in self.known:
                news.append((entry, key))
            if time.monotonic() - added_at >= _INDEX_EVERY_S:
                self._index.add(news)
                news, added_at = [], time.monotonic()
            yield entry, content, key
        self._index.add(news)


class UnlabelledFiles(PredictedFiles):
    """The images or videos at an address, and a model's predictions for them."""

    def __init__(self, bundle: Bundle, data: str, workspace_uri: str, overrides: Overrides = ()) -> None:
        self._keys = _data_keys(bundle, overrides)
        _check_is_a_collection(data, bundle.task.medium)
        workspace = Workspace.create(workspace_uri)
        source, known = _list(data, workspace, bundle.task.medium)
        self.entries = _media_in(source, self._keys.exclude)  # by path
        super().__init__(bundle, workspace, source, known)

    def part(self, number: int, count: int) -> list[Entry]:
        """By path alone, so parts that each list the data agree while files arrive."""
        return [entry for entry in self.entries if zlib.crc32(printable(entry.key).encode()) % count == number]

    def check_few_are_bad(self, outcome: Outcome) -> None:
        bad = [{"path": printable(entry.key), "reason": reason} for entry, reason in sorted(outcome.errors.items())]
        paths, total = (entry.key for entry in self.entries), len(bad) + len(outcome.questions)
        check_bad_share(bad, total, paths, self._keys, self.source.store.uri, are_labelled=False)


@retry(retry=retry_if_exception_type(SourceChanged), stop=stop_after_attempt(3), reraise=True)
def _list(data: str, workspace: Workspace, medium: Medium) -> tuple[Source, dict[Entry, bytes]]:
    """With the keys of the files that were read before.

    A listing that lacks one of those may be cut short. Or the file came just now, and another run has read it.
    """
    source = list_source(data, workspace.source, medium)
    return source, SourceIndex(workspace, source.store.uri).keys_of(source.entries, source.check_are_gone)


def _data_keys(bundle: Bundle, overrides: Overrides) -> DataSection:
    """The training's data.exclude is not inherited: it may name the very folder that holds the unlabelled files."""
    settings = override_settings(overrides)
    for setting in settings:
        if setting.path not in _KEYS:
            raise InputError(
                f"{setting.origin}: a model predicts with its own recipe. Set only data.max_bad or data.exclude."
            )
    inherited = [one for one in stored_settings(bundle.recipe) if one.path != ("data", "exclude")]
    return check_settings([*inherited, *settings], bundle.task.recipe_type).data


def _check_is_a_collection(data: str, medium: Medium) -> None:
    remedy = f"Give a folder of {medium.plural}, or a zip or tar of one."
    if not data:
        raise InputError(f"--data is empty. {remedy}")
    store = open_store(data)
    if store.is_folder():
        return
    if not store.parent().exists(store.name):
        raise InputError(f"The data {printable(store.uri)} does not exist. {remedy}")
    if medium.has_suffix(store.name) or store.name.lower().endswith(LABEL_SUFFIXES):
        raise InputError(f"The data {printable(store.uri)} is a single file. {remedy}")


def _media_in(source: Source, patterns: Sequence[str]) -> list[Entry]:
    shown, excluded = without(source, patterns)
    for pattern in (pattern for pattern, entries in excluded.items() if not entries):
        log.warning("data.exclude has '%s', which matches no file.", pattern)
    if not shown.media:
        cause = "data.exclude leaves" if any(excluded.values()) else "There is"
        raise InputError(
            f"{cause} no {source.medium.noun} in {printable(source.store.uri)}. "
            f"Give a folder of {source.medium.plural}, or a zip or tar of one."
        )
    return shown.media
