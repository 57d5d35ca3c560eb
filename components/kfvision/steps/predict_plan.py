"""The first step of a prediction in parts. It checks all that it can without a GPU, and sees how much work is left."""

import logging
import math
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Self

from kfvision.errors import InputError, KfvisionError, printable
from kfvision.inference.batch import UnlabelledFiles
from kfvision.inference.model import ExtraSource, open_extra_source
from kfvision.inference.predictions import Question
from kfvision.inference.tables import check_output
from kfvision.launch.kubernetes.doctor import check_shared
from kfvision.launch.kubernetes.site import Site
from kfvision.registry.versions import open_model, pinned
from kfvision.review.drift import DEFAULT_LEVEL
from kfvision.steps.drift import check_level
from kfvision.storage import Store, open_file, open_store
from kfvision.storage.records import read_record, write_record
from kfvision.workspace import Workspace

log = logging.getLogger(__name__)

KIND = "prediction-plan"

_RECORD = "plan.json"


@dataclass(frozen=True)
class Plan:
    """Whatever could resolve differently in a later step is resolved here."""

    store: Store
    model: str
    data: str
    output: str
    if_exists: str
    overrides: list[str]
    boxes: str
    detector: str
    drift_level: float  # 0: no check
    stored: int  # the files whose predictions were found
    parts: int  # 0 if that was all of them
    wants_gpu: bool

    @classmethod
    def open(cls, uri: str) -> Self:
        store = open_store(uri)
        if not store.exists(_RECORD):
            raise InputError(f"{printable(uri)} is not the plan of a prediction. Pass the output of plan_prediction.")
        return cls(store, **read_record(store, _RECORD, KIND))

    @classmethod
    def open_part(cls, uri: str) -> tuple[Self, int]:
        store, name = open_file(uri)
        if store.exists(_RECORD) and store.uri_of(name) in (uris := (plan := cls.open(store.uri)).part_uris(least=1)):
            return plan, uris.index(store.uri_of(name))
        raise InputError(f"{printable(uri)} is not a part of a prediction. Pass one item of plan_prediction's Output.")

    def part_uris(self, least: int = 0) -> list[str]:
        """Each names its plan too, because kfp.local hands a loop's body nothing but the item."""
        return [self.store.uri_of(f"part-{part}") for part in range(max(least, self.parts))]

    @property
    def workspace(self) -> Workspace:
        return Workspace.holding(self.store)

    def save(self) -> None:
        body = {one.name: getattr(self, one.name) for one in fields(self) if one.name != "store"}
        write_record(self.store, _RECORD, KIND, body)


def plan_prediction(
    model: str,
    data: str,
    output: str,
    workspace_uri: str,
    overrides: Sequence[str] = (),
    boxes: str = "",
    detector: str = "",
    if_exists: str = "fail",
    drift_level: float = DEFAULT_LEVEL,
    parts: int = 0,
    gpus_per_part: int = 1,
    site: Site | None = None,
) -> Plan:
    """With `parts` at 0, the chart's settings choose the number, and without a chart there is at most one."""
    if drift_level:
        check_level(drift_level)
    if parts < 0:
        raise InputError(f"parts is {parts}. Give the number of pods, or 0 for as many as the new files need.")
    if gpus_per_part not in (0, 1):
        raise InputError(f"gpus_per_part is {gpus_per_part}. Give 1 or 0. To use more GPUs, raise parts.")
    if not model:
        raise InputError("model is empty. Give models:/NAME@champion, models:/NAME/VERSION or a bundle's folder.")
    now = datetime.now(UTC)
    data, output = dated(data, now), table_address(output, if_exists, now)
    for uri in filter(None, (workspace_uri, data, output)):
        check_shared(site, uri)
    model, detector = pinned(model, workspace_uri), pinned(detector, workspace_uri)

    opener = partial(open_model, workspace_uri=workspace_uri)
    with opener(model) as bundle:
        files = UnlabelledFiles(bundle, data, workspace_uri, overrides)
        with open_extra_source(bundle, boxes, detector, opener) as extra:
            stored = 0 if detector else _count_stored(files, extra)  # only a detector's own run tells its boxes
    _check_can_be_written(output)

    left = len(files.entries) - stored
    count = _count_parts(left, parts, site)
    if detector and count > 1:
        log.warning("With a detector there is one part, since the step that joins parts would run it again.")
        count = 1
    wants_gpu = bool(site and gpus_per_part and left >= site.settings.predict_min_files_for_gpu)
    store = files.workspace.plan(f"{now:%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}")
    asked = model, files.source.store.uri, output, if_exists, list(overrides), boxes, detector, drift_level
    plan = Plan(store, *asked, stored, count, wants_gpu)
    plan.save()
    work = f"{left:,} are left to predict, in {count} part{'s' * (count > 1)}" if left else "all are predicted already"
    log.info("%s", printable(f"Found {len(files.entries):,} {bundle.task.medium.plural} for {model}: {work}."))
    return plan


def dated(uri: str, now: datetime) -> str:
    """A schedule gives every run the same address, so words in it stand for the run's day or time."""
    uri = uri and open_store(uri).uri  # without percent escapes
    words = {"date": now.date(), "yesterday": now.date() - timedelta(days=1), "time": f"{now:%Y-%m-%dT%H%M%SZ}"}
    for word, value in words.items():
        uri = uri.replace(f"{{{word}}}", str(value))
    return uri


def table_address(output: str, if_exists: str, now: datetime) -> str:
    if if_exists not in ("fail", "replace"):
        raise InputError(f"if_exists is '{printable(if_exists)}'. Give fail or replace.")
    if not output:
        raise InputError("output is empty. Give a folder with a / at its end, or a .parquet, .csv or .jsonl file.")
    uri = dated(output + "{time}.parquet" if output.endswith("/") else output, now)
    try:
        check_output(uri)
    except InputError as error:
        raise InputError(f"{error} Or end it with a /, for a new table in that folder at each run.") from None
    check_is_free(uri, if_exists)
    return uri


def check_is_free(output: str, if_exists: str) -> None:
    store, key = open_file(output)
    if if_exists != "replace" and store.exists(key):
        raise InputError(
            f"The table {printable(output)} exists. For a new one at each run, put {{time}} into output, "
            "or give a folder with a / at its end. To overwrite it, set if_exists to replace."
        )


def _count_stored(files: UnlabelledFiles, boxes: ExtraSource | None) -> int:
    """It reads none of the files, so a copy under a new name counts as new."""
    source, keys, stored, count = files.source, files.known, files.stored.answered(files.known.values()), 0
    for entry in files.entries:
        extra = boxes.find(source.store.uri_of(entry.key), b"") if boxes else None  # it refuses a file that it lacks
        count += entry in keys and Question.about(keys[entry], extra) in stored
    return count


def _count_parts(left: int, asked: int, site: Site | None) -> int:
    if not site:
        return min(left, asked or 1)
    most = site.settings.predict_max_parts
    if asked > most:
        log.warning("parts is %d, and the chart's predict.maxParts allows %d.", asked, most)
    return min(left, most, asked or math.ceil(left / site.settings.predict_files_per_part))


def _check_can_be_written(output: str) -> None:
    store, probe = open_file(output)[0], f".kfvision-check-{uuid.uuid4().hex}"
    try:
        store.write(probe, b"")
    except KfvisionError as error:
        raise InputError(f"The table {printable(output)} could not be written. {error} Give another output.") from None
    with suppress(KfvisionError):  # the table itself needs no right to delete
        store.delete(probe)
