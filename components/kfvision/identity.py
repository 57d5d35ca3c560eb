"""Names that follow from content."""

import hashlib
import json

# Raise one of these only when the same inputs give another result than before: it makes everyone redo that work.
PIXELS_REVISION = 1
TRAINING_REVISION = 1
SCORES_REVISION = 2  # of the stored predictions too
FEATURES_REVISION = 1

_ID_LENGTH = 20


def content_id(*parts: object) -> str:
    """A short id of JSON values that does not depend on the order of their keys."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:_ID_LENGTH]


def sample_key(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
