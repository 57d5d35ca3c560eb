"""From a request to its response, in each of the ways to ask for predictions."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from kfvision.server import open_inference
from kfvision.server.bodies import Columns, Row, as_json, rows_in_form, rows_in_json
from kfvision.server.following import Follower
from kfvision.server.keeping import Keeper
from kfvision.server.model import Answer, LoadedModel
from kfvision.server.room import Place, Refusal, Room


class Answerer:
    """Bodies are parsed in the event loop, so only one at a time is held twice."""

    def __init__(self, follower: Follower, room: Room, keeper: Keeper | None) -> None:
        self._follower, self._room, self._keeper = follower, room, keeper

    @contextmanager
    def model_for(self, request: Request) -> Iterator[LoadedModel]:
        """The one that answers, if it is the one that the path names."""
        with self._follower.using() as model:
            name, version = request.path_params.get("name", model.name), request.path_params.get("version")
            if name != model.name or (version is not None and version != str(model.version or "")):
                raise Refusal(f"This server has only the model {model}.", HTTPStatus.NOT_FOUND)
            yield model

    def columns(self, model: LoadedModel) -> Columns:
        return Columns(model.medium.noun, model.extra_input.name if model.extra_input else None, self._room.queue_mib)

    async def predict(self, request: Request, is_json: bool = False) -> Response:
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        with self.model_for(request) as model, Place(self._room, request) as place:
            columns = self.columns(model)
            if kind == "multipart/form-data":
                rows = await rows_in_form(request.headers, place.chunks(), columns)
            elif is_json or kind == "application/json":
                rows = rows_in_json(await place.body(), columns)
            else:  # also for the type of a web form, which curl gives to any body
                rows = [Row(await place.body(), as_json(request.query_params.get(columns.extra or "")))]
            return _response(model, await self._answers(request, place, model, rows))

    async def infer(self, request: Request) -> Response:
        with self.model_for(request) as model, Place(self._room, request) as place:
            json_length = request.headers.get(open_inference.JSON_LENGTH)
            rows, wishes = open_inference.read_request(await place.body(), json_length, self.columns(model))
            answers = await self._answers(request, place, model, rows)
            if _status_of(answers) != HTTPStatus.OK:
                return _response(model, answers)
            return open_inference.response(model.name, model.version, [one.text for one in answers], wishes)

    async def _answers(self, request: Request, place: Place, model: LoadedModel, rows: list[Row]) -> list[Answer]:
        """When a caller gives up, so does the server. Or it would fall ever further behind."""
        place.hold_files(row.size for row in rows)
        futures = list(map(asyncio.wrap_future, model.submit(rows)))

        def give_up(_: object) -> None:
            for future in futures:
                future.cancel()

        hanging_up = asyncio.ensure_future(request.receive())  # after the body, there is no other message
        hanging_up.add_done_callback(give_up)
        try:
            await asyncio.wait(futures)
        finally:
            hanging_up.cancel()
        if any(future.cancelled() for future in futures):
            raise ClientDisconnect
        answers = [future.result() for future in futures]
        for row, answer in zip(rows, answers, strict=True):
            if self._keeper and answer.outcome == "predicted" and isinstance(row.content, bytes):
                self._keeper.offer(row.content, model.medium)
        return answers


def _status_of(answers: Sequence[Answer]) -> HTTPStatus:
    outcomes = {answer.outcome for answer in answers}
    if "predicted" in outcomes:
        return HTTPStatus.OK
    return HTTPStatus.INTERNAL_SERVER_ERROR if "failed" in outcomes else HTTPStatus.BAD_REQUEST


def _response(model: LoadedModel, answers: Sequence[Answer]) -> Response:
    """Each answer is JSON already."""
    rest: dict[str, object] = {"model": {"name": model.name, "version": model.version}}
    if (status := _status_of(answers)) != HTTPStatus.OK:
        which = f"The {model.medium.noun}" if len(answers) == 1 else f"No {model.medium.noun} was predicted. The first"
        rest["error"] = f"{which} has no prediction: {json.loads(answers[0].text)['error'].rstrip('.')}."
    text = f'{{"predictions": [{", ".join(answer.text for answer in answers)}], {json.dumps(rest)[1:]}'
    return Response(text, status, media_type="application/json")
