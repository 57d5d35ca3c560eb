"""Scores a model on any labelled data, as it lies and without preparing it."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from kfvision.data.duplicates.pictures import FingerprintedPicture, picture_of
from kfvision.data.labels.validation import BadLabel, LabelValidator, SourceImage, describe_findings
from kfvision.data.prepared.stored_form import StoredForm
from kfvision.data.source.bad_share import check_bad_share, check_missing_share
from kfvision.data.source.files import Found, Source, read_file
from kfvision.errors import InputError, SourceChanged, printable
from kfvision.identity import sample_key
from kfvision.inference.bundle import Bundle
from kfvision.inference.leakage import home_of, leaked_among
from kfvision.inference.model import ExtraSource
from kfvision.inference.scoring import Scores, ToScore, figures_of, score_files
from kfvision.media.images import Pixels, UnreadableImage, upright_header
from kfvision.recipe.schema import LabelledData
from kfvision.recipe.settings import Overrides, check_settings, override_settings, stored_settings
from kfvision.storage import Entry, Store, open_store
from kfvision.tasks.protocol import Task
from kfvision.tasks.reading import read_labels

log = logging.getLogger(__name__)

_READING_KEYS = ("max_bad", "text_encoding", "exclude", "drop_classes", "merge_classes")
# They say how the training's files were saved, which tells nothing of other files. A wrong one would misread those.
_NOT_INHERITED = ("text_encoding", "format", "root", "delimiter", "path_column", "split_column", "group_column")


def evaluate_folder(
    bundle: Bundle, data: str, overrides: Overrides = (), extra: ExtraSource | None = None, workspace_uri: str = ""
) -> dict[str, Any]:
    """The figures of every labelled file, whatever its split, and under `unseen` those without training pictures.

    `overrides` say how to read the data. `extra` gives the task's extra input, in place of the labels.
    """
    scores, _ = score_folder(bundle, data, overrides, extra, workspace_uri)
    unseen = scores.summary(bundle, extra.origin) if extra else scores.summary(bundle)
    evaluation = unseen.pop("evaluation")
    return figures_of(bundle.task, scores.table) | {
        "evaluation": evaluation | {"samples": len(scores.table)},
        "unseen": unseen | {"samples": evaluation["samples"]},
    }


def score_folder(
    bundle: Bundle,
    data: str,
    overrides: Overrides = (),
    extra: ExtraSource | None = None,
    workspace_uri: str = "",
    read_like: Bundle | None = None,
) -> tuple[Scores, Found]:
    """With `read_like`, the labels are read as for that model, so that two models meet the same."""
    with tempfile.TemporaryDirectory(prefix="kfvision-") as scratch:
        reader, source, found = read_labels_for(read_like or bundle, data, overrides, open_store(scratch).child)
        pictures = _SourcePictures(source, bundle.task.stored_form())
        scores = _score_source(bundle, source, found, reader, extra, pictures)
        home = home_of(bundle, open_store(workspace_uri) if workspace_uri else None)
        return replace(scores, leaked=leaked_among(bundle, _groups(found, scores), pictures.found, home)), found


def read_labels_for(
    bundle: Bundle, data: str, overrides: Overrides, scratch: Callable[[str], Store]
) -> tuple[Task, Source, Found]:
    """As `read_labels` gives them, after the model's task with the settings that read them."""
    reader = _reader(bundle, overrides)
    own, trained = reader.recipe.data, bundle.task.recipe.data
    are_the_models = (own.drop_classes, own.merge_classes) == (trained.drop_classes, trained.merge_classes)
    return reader, *read_labels(reader, data, scratch, are_the_models, bundle.classes)


def _reader(bundle: Bundle, overrides: Overrides) -> Task:
    """The model's task, with the settings for this data."""
    settings = override_settings(overrides)
    has_formats = isinstance(bundle.task.recipe.data, LabelledData)
    shared = [*_READING_KEYS, *(("format", "root") if has_formats else ())]
    allowed = [*(f"data.{name}" for name in shared), *bundle.task.reading_keys]
    for setting in settings:
        if ".".join(setting.path) not in allowed and setting.path[:2] != ("data", "merge_classes"):
            raise InputError(
                f"{setting.origin}: a model is scored with its own recipe. "
                f"Set only {', '.join(allowed[:-1])} or {allowed[-1]}."
            )
    forgotten = [("data", name) for name in (_NOT_INHERITED if has_formats else ["text_encoding"])]
    inherited = [one for one in stored_settings(bundle.recipe) if one.path not in forgotten]
    return type(bundle.task)(check_settings([*inherited, *settings], bundle.task.recipe_type))


def _groups(found: Found, scores: Scores) -> dict[bytes, str | bytes]:
    """Each scored sample's, or else its own key."""
    by_path = {printable(file.entry.key): str(file.group) for file in found.files if file.group is not None}
    rows = zip(scores.table["key"].to_pylist(), scores.table["path"].to_pylist(), strict=True)
    return {key: by_path.get(path) or key for key, path in rows}


class _SourcePictures:
    """Only fingerprints stay in memory. The few pictures whose pixels are needed are read again."""

    def __init__(self, source: Source, form: StoredForm) -> None:
        self._source, self._form = source, form
        self._again = lru_cache(maxsize=4)(self._read)
        self.found: dict[bytes, FingerprintedPicture] = {}

    def add(self, key: bytes, entry: Entry, content: bytes) -> None:
        picture = picture_of(content, self._form)
        frames = picture.frames and picture.frames._replace(read=partial(self._frame, entry))
        self.found[key] = picture._replace(pixels=lambda: self._again(entry).pixels(), frames=frames)

    def _frame(self, entry: Entry, number: int) -> Pixels:
        frames = self._again(entry).frames
        assert frames
        return frames.read(number)

    def _read(self, entry: Entry) -> FingerprintedPicture:
        content = read_file(self._source.store, entry)
        if isinstance(content, UnreadableImage):
            raise SourceChanged(self._source.store.uri_of(entry.key))
        return picture_of(content, self._form)


def _score_source(
    bundle: Bundle,
    source: Source,
    found: Found,
    reader: Task,
    extra: ExtraSource | None,
    pictures: _SourcePictures,
) -> Scores:
    check_missing_share(source, found, reader.recipe.data)
    present = {name for file in found.files for name in bundle.task.classes_in(file.label)}
    unknown = sorted(present.difference(bundle.classes))
    if present and len(unknown) == len(present):
        raise InputError(
            f"The model knows none of the classes in {printable(source.store.uri)} ({', '.join(unknown[:5])}). "
            f"Give them the model's names ({', '.join(bundle.classes[:5])}): -o 'data.merge_classes={{OLD: NEW}}'"
        )
    if unknown:
        found.notes.append(
            f"The model does not know these classes, so they count as misses: {', '.join(unknown[:10])}."
        )
    for note in found.notes:
        log.info("%s", note)
    validator, refused = LabelValidator(reader.settle_label), dict(found.missing)
    files = _validated(source, found, validator, refused, pictures)
    scores = score_files(bundle, files, len(found.files), "Evaluating", extra)
    scores.unreadable.extend({"path": path, "reason": reason} for path, reason in refused.items())
    total = len(found.files) + len(found.missing)
    paths = (file.entry.key for file in found.files)
    check_bad_share(scores.unreadable, total, paths, reader.recipe.data, source.store.uri)
    for line in describe_findings(validator.findings):
        log.info("%s", line)
    if not len(scores.table):
        raise InputError(f"No file in {printable(source.store.uri)} can be scored. Repair them.")
    return scores


def _validated(
    source: Source, found: Found, validator: LabelValidator, refused: dict[str, str], pictures: _SourcePictures
) -> Iterator[ToScore]:
    for entry, label, *_ in found.files:
        path, content, key = printable(entry.key), read_file(source.store, entry), None
        if isinstance(content, bytes):
            key = sample_key(content)
            with suppress(UnreadableImage):  # the model will say so
                pictures.add(key, entry, content)
                label = validator.validate(label, SourceImage(*upright_header(content)), path)
        if isinstance(label, BadLabel):
            refused[path] = str(label)
        else:
            yield key, label, path, content
