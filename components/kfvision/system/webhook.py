"""Tells the address in KFVISION_WEBHOOK_URL what became of a run. That address is often a secret."""

import http.client
import json
import logging
import os
import time
import urllib.error
import urllib.request

from kfvision.errors import printable, without_secrets

log = logging.getLogger(__name__)

VARIABLE = "KFVISION_WEBHOOK_URL"

_PAUSES_S = (0, 1, 3)


def notify(event: str, text: str, **facts: object) -> None:
    """A receiver that is down never fails a run."""
    if not (url := os.environ.get(VARIABLE, "").strip()):
        return
    body, cause = (
        json.dumps({"event": event, "text": without_secrets(printable(text)), **facts}).encode(),
        "it is no http(s) address",
    )
    for pause_s in _PAUSES_S if url.startswith(("http://", "https://")) else ():
        time.sleep(pause_s)
        try:
            urllib.request.urlopen(
                urllib.request.Request(url, body, {"Content-Type": "application/json"}), timeout=10
            ).close()
            return
        except urllib.error.HTTPError as error:
            cause = f"it answers {error.code}"
            if error.code < 500 and error.code != 429:
                break
        except (OSError, ValueError, http.client.HTTPException):
            cause = "it cannot be reached"
    log.info(f"The webhook was not told: {cause}. Check {VARIABLE}.")
