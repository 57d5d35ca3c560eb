"""A lock in a bucket. It needs no conditional write, which some servers accept and ignore.

Each contender writes a claim and then lists the claims. Of two at once, at least one sees the other and steps back.
"""

import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from kfvision.errors import KfvisionError, Unavailable

if TYPE_CHECKING:
    from kfvision.storage.s3 import S3Store

EXPIRY_S = 30.0  # a holder that has not renewed its claim for so long counts as dead


@contextmanager
def leased(claims: "S3Store", on_wait: Callable[[], None] | None) -> Iterator[Callable[[], None]]:
    mine, released, lost = uuid.uuid4().hex, threading.Event(), threading.Event()

    def renew() -> None:
        while not lost.is_set() and not released.wait(EXPIRY_S / 6):
            with suppress(KfvisionError):
                if claims.exists(mine):
                    claims.write(mine, b"")
                else:
                    lost.set()

    def check_is_held() -> None:
        if lost.is_set():
            raise Unavailable(f"This run was silent for {EXPIRY_S:g} s, and another took {claims.uri}. Run it again.")

    renewing = threading.Thread(target=renew, daemon=True)
    try:
        while not _claim(claims, mine):
            if on_wait:
                on_wait()
                on_wait = None
            time.sleep(random.uniform(0.1, EXPIRY_S / 10))
        renewing.start()
        yield check_is_held
    finally:
        released.set()
        if renewing.is_alive():
            renewing.join()
        with suppress(KfvisionError):  # then it expires
            claims.delete(mine)


def _claim(claims: "S3Store", mine: str) -> bool:
    claims.write(mine, b"")
    rivals = {claim.key: claim.modified_at for claim in claims.walk_dated()}
    now = rivals.pop(mine, 0)
    dead = [name for name, renewed_at in rivals.items() if now - renewed_at > EXPIRY_S]
    for name in dead:
        claims.delete(name)
    if now and len(dead) == len(rivals):
        return True
    claims.delete(mine)
    return False
