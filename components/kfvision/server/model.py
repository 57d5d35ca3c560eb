"""One loaded version, which answers the files of any number of requests."""

import io
import json
import logging
import math
import time
import zipfile
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

from PIL import Image

from kfvision.errors import InputError, KfvisionError
from kfvision.inference.agreement import answers_as_evaluated, read_check_samples
from kfvision.inference.bundle import Bundle
from kfvision.inference.decision import Decision
from kfvision.media import IMAGES, Medium
from kfvision.media.images import MAX_PIXELS, UnreadableImage, pixels_in
from kfvision.server.batching import Lane
from kfvision.server.bodies import Row, parse_json
from kfvision.server.metrics import Metrics
from kfvision.server.room import Refusal
from kfvision.system.machine import usable_cores

log = logging.getLogger(__name__)

_CPU_BATCH, _DEVICE_BATCH = 16, 32  # on a CPU, a larger one would gain little, and keep its first file waiting
_HUGE_PIXELS = MAX_PIXELS // 4
_GIVING_WAY_S = 0.02


class Answer(NamedTuple):
    outcome: Literal["predicted", "unreadable", "failed"]  # the last is the model's fault, and not the file's
    text: str  # JSON: a prediction, or an `error`


class _Job(Future[Answer]):
    def __init__(self, row: Row) -> None:
        super().__init__()
        self.row = row

    def cancel(self) -> bool:
        if is_cancelled := super().cancel():
            self.row = Row(b"")  # the request has given up its place, while this still waits in a lane
        return is_cancelled


class LoadedModel:
    """It has been tried, also on its check samples, once it is made. A bundle that is not registered has no version."""

    def __init__(self, bundle: Bundle, name: str, version: int | None, max_megapixels: int, metrics: Metrics) -> None:
        import torch

        from kfvision.inference.predictor import Predictor
        from kfvision.system.devices import has_accelerator

        if torch.get_num_threads() > usable_cores():  # torch counts the node's cores, and not the pod's
            torch.set_num_threads(usable_cores())
        self.name, self.version, self._max_megapixels, self._metrics = name, version, max_megapixels, metrics
        self.medium, self.extra_input = bundle.task.medium, bundle.task.extra_input
        self._decision, self._predictor = Decision.of(bundle), Predictor(bundle)
        try:
            self._check(bundle)
        except BaseException:
            self._predictor.close()
            raise
        # A second batch is decoded while a device runs the first. On a CPU it would only halve the batches.
        most, threads = (_DEVICE_BATCH, 2) if has_accelerator() else (_CPU_BATCH, 1)
        self._huge = Lane(self._answer_huge, 1)
        self._usual = Lane(self._answer_usual, most, threads if self.medium is IMAGES else usable_cores())

    def __str__(self) -> str:
        return f"'{self.name}'" if self.version is None else f"'{self.name}' version {self.version}"

    def submit(self, rows: Sequence[Row]) -> Sequence[Future[Answer]]:
        """A future that is cancelled before its batch begins costs nothing."""
        jobs = list(map(_Job, rows))
        self._usual.add(jobs)
        return jobs

    def close(self) -> None:
        self._usual.close()
        self._huge.close()
        self._predictor.close()

    def _check(self, bundle: Bundle) -> None:
        samples = read_check_samples(bundle.store)
        try:
            self._predict([_trial_file(self.medium)], [None])
            results = list(
                self._predictor.predict([one.content for one in samples], [json.loads(one.extra) for one in samples])
            )
        except Exception as error:  # a task can be the user's own code
            raise KfvisionError(f"{self} fails on a trial {self.medium.noun}: {error!r}. Serve another.") from error
        answers = [one for one in results if not isinstance(one, UnreadableImage)]
        evaluated = [one.prediction for one in samples]
        if len(answers) < len(samples) or not answers_as_evaluated(bundle.task, answers, evaluated):
            raise InputError(
                f"{self} does not answer its test samples as it did when it was evaluated. "
                "Serve it with the image and the code that trained it, or serve another version."
            )
        if samples:
            log.info("%s answers %d test samples as it did when it was evaluated.", self, len(samples))

    def _answer_usual(self, jobs: list[_Job]) -> None:
        """A huge image takes seconds. Those go one by one, so that a photo waits for at most one of them."""
        usual, huge = list[_Job](), list[_Job]()
        for job in jobs:
            pixels = self._pixels_in(job.row.content)
            if pixels > self._max_megapixels * 10**6:
                job.row, pixels = Row(_too_large(pixels, self._max_megapixels)), 0
            (huge if pixels > _HUGE_PIXELS else usual).append(job)
        self._huge.add(huge)
        self._answer(usual)

    def _answer_huge(self, jobs: list[_Job]) -> None:
        self._answer(jobs)
        time.sleep(_GIVING_WAY_S)  # with one core the predictor has one turn, and this thread would take it again

    def _pixels_in(self, content: bytes | UnreadableImage) -> int:
        try:
            return pixels_in(content) if self.medium is IMAGES and isinstance(content, bytes) else 0
        except Exception:  # the predictor will meet it too, and report it
            return 0

    def _answer(self, jobs: list[_Job]) -> None:
        if wanted := [job for job in jobs if job.set_running_or_notify_cancel()]:
            self._metrics.batch_files.observe(len(wanted))
            for job, answer in zip(wanted, self._answers([job.row for job in wanted]), strict=True):
                self._metrics.files.labels(self.name, self.version or "", answer.outcome).inc()
                job.set_result(answer)

    def _answers(self, rows: list[Row]) -> list[Answer]:
        """If the model fails, each file is tried alone, so that no request suffers for another's."""
        try:
            return self._predict(*zip(*map(self._with_extra, rows), strict=True))
        except Exception:
            if len(rows) == 1:
                log.exception("%s failed on a file.", self)
                return [Answer("failed", json.dumps({"error": "the model failed on it; see the server's log"}))]
        return [answer for row in rows for answer in self._answers([row])]

    def _with_extra(self, row: Row) -> tuple[bytes | UnreadableImage, Any]:
        if not (self.extra_input and row.extra):
            return row.content, None
        where = f"its {self.extra_input.name} cannot be read"
        try:
            value = parse_json(row.extra)
            return row.content, None if value is None else self.extra_input.from_json(value, where)
        except Refusal as refusal:
            return UnreadableImage(f"{where}. {refusal.detail}"), None
        except (InputError, ValueError, RecursionError) as error:
            return UnreadableImage(str(error)), None

    def _predict(self, files: Sequence[bytes | UnreadableImage], extras: Sequence[Any]) -> list[Answer]:
        return [
            Answer("unreadable", json.dumps({"error": str(result)}))
            if isinstance(result, UnreadableImage)
            else Answer("predicted", json.dumps(self._decision.apply(result), allow_nan=False))
            for result in self._predictor.predict(files, extras)
        ]


def _too_large(pixels: int, max_megapixels: int) -> UnreadableImage:
    return UnreadableImage(
        f"decoding it takes the memory of {math.ceil(pixels / 10**6)} million pixels, and the limit is "
        f"{max_megapixels} million; shrink it, or raise the server's --max-megapixels"
    )


def _trial_file(medium: Medium) -> bytes:
    picture, frames = io.BytesIO(), io.BytesIO()
    Image.radial_gradient("L").resize((256, 128)).save(picture, "PNG")
    with zipfile.ZipFile(frames, "w") as archive:
        for number in range(8):
            archive.writestr(f"{number}.png", picture.getvalue())
    return (picture if medium is IMAGES else frames).getvalue()
