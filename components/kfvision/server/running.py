"""A server's life: it listens at once, loads its model, follows the alias, and finishes its requests at the end."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import uvicorn

from kfvision.errors import KfvisionError, Stopped
from kfvision.server.answering import Answerer
from kfvision.server.app import build_app
from kfvision.server.following import Follower
from kfvision.server.keeping import Keeper
from kfvision.server.metrics import Metrics
from kfvision.server.room import Room
from kfvision.server.settings import Settings, listen
from kfvision.system.ca_bundle import trust_private_ca

log = logging.getLogger(__name__)

_CODE_PATH = "KFVISION_CODE_PATH"  # the chart's PYTHONPATH, in an endpoint
_FINISHING_S = 120
_KEEP_ALIVE_S = 120  # longer than a proxy's own, or it would send on a connection that is just being closed


class Running(NamedTuple):
    url: str
    follower: Follower
    thread: threading.Thread


def serve(model: str, workspace_uri: str, settings: Settings) -> None:
    """Until `Stopped` is raised in this thread, which is a server's usual end."""
    trust_private_ca()
    sys.path += filter(None, os.environ.get(_CODE_PATH, "").split(os.pathsep))
    with listening(model, workspace_uri, settings) as server:
        server.follower.load()
        try:
            log.info("Send files to %s/predict. %s/docs describes it. Ctrl-C stops it.", server.url, server.url)
            while server.thread.is_alive():
                time.sleep(settings.follow_seconds)
                server.follower.follow()
        except Stopped:
            log.info("Finishing the requests in hand.")
            return
    raise KfvisionError("The server has ended by itself. Start it again.")


@contextmanager
def listening(model: str, workspace_uri: str, settings: Settings) -> Iterator[Running]:
    """It is live within the block, and ready once the follower has loaded the model."""
    metrics, room = Metrics(), Room(settings.request_mib, settings.queue_mib)
    metrics.held_bytes.set_function(lambda: room.held_bytes)
    follower, keeper = Follower(model, workspace_uri, settings.max_megapixels, metrics), None
    with listen(settings) as listener, ExitStack() as stack:
        stack.callback(follower.close)
        if settings.keep:
            keeper = Keeper(settings.keep, settings.keep_share, metrics)
            stack.callback(keeper.close)

        def is_ready() -> bool:
            return follower.model is not None and not server.should_exit

        config = uvicorn.Config(
            build_app(Answerer(follower, room, keeper), is_ready, settings.token, metrics),
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # a caller may put a secret into an address
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_lame_duck=settings.linger_seconds,
            timeout_graceful_shutdown=_FINISHING_S,
        )
        server: uvicorn.Server = uvicorn.Server(config)
        host, port = listener.getsockname()[:2]
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Running(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}", follower, thread)
        finally:
            server.should_exit = True
            thread.join()
