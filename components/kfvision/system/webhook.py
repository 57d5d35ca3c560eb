"""Tells the address in KFVISION_WEBHOOK_URL what became of a run. That address is often a secret."""

import http.client
import json
import logging
import os
import urllib.error
import urllib.request

from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from kfvision.errors import printable, without_secrets

log = logging.getLogger(__name__)

VARIABLE = "KFVISION_WEBHOOK_URL"

_UNREACHABLE = OSError, ValueError, http.client.HTTPException


def notify(event: str, text: str, **facts: object) -> None:
    """A receiver that is down never fails a run."""
    url = os.environ.get(VARIABLE, "").strip()
    if url:
        body = {"event": event, "text": without_secrets(printable(text)), **facts}
        if cause := _post(url, json.dumps(body).encode()):
            log.warning(f"The webhook was not told: {cause}. Check {VARIABLE}.")


def _post(url: str, body: bytes) -> str:
    """Gives the cause of a failure, in words that do not repeat the address."""
    if not url.startswith(("http://", "https://")):
        return "it is no http(s) address"
    try:
        _send(url, body)
    except urllib.error.HTTPError as error:
        return f"it answers {error.code}"
    except _UNREACHABLE:
        return "it cannot be reached"
    return ""


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code >= 500 or error.code == 429
    return isinstance(error, _UNREACHABLE)


@retry(retry=retry_if_exception(_may_pass), stop=stop_after_attempt(3), wait=wait_exponential(exp_base=3), reraise=True)
def _send(url: str, body: bytes) -> None:
    urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"}), timeout=10).close()
