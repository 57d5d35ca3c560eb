"""Puts a bucket's listing together from its pages, without trusting the server to say where it goes on or ends.

Some servers give a continuation token that skips or repeats keys, and some call a listing complete too early. So each
page is asked for by the last key of the one before, until that brings nothing new.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kfvision.errors import KfvisionError


class Listed(NamedTuple):
    key: str  # in the bucket
    size: int
    etag: str
    modified_at: str


class Start(NamedTuple):
    after_key: str = ""
    token: str = ""


class Page(NamedTuple):
    objects: list[Listed]  # in the server's order, which on SeaweedFS is not that of the keys
    next_token: str  # empty if the server calls the listing complete


def every_object(read_page: Callable[[Start], Page], prefix: str, uri: str) -> Iterator[Listed]:
    """Each object below the prefix, once."""
    seen: set[str] = set()
    followed: set[str] = set()
    last_key, asked_after, page = prefix, None, read_page(Start())
    while True:
        for one in page.objects:
            if one.key not in seen:
                seen.add(one.key)
                last_key = one.key
                yield one
        if last_key != asked_after:
            asked_after, following = last_key, read_page(Start(after_key=last_key))
            is_gap = not following.objects and following.next_token
            if is_gap or any(one.key not in seen for one in following.objects):
                page = following
                continue
        # Only a token leads past an empty page, or on with a server that ignores the key and starts again.
        if not page.next_token:
            return
        if page.next_token in followed:
            raise KfvisionError(f"The server's listing of {uri} repeats itself and does not end. Upgrade the server.")
        followed.add(page.next_token)
        page = read_page(Start(token=page.next_token))
