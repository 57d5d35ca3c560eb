"""The pictures of unlabelled files on a page, with the model's answers drawn."""

import json

from kfvision.inference.batch import UnlabelledFiles
from kfvision.inference.decision import Decision
from kfvision.inference.predictions import Seen
from kfvision.media.images import UnreadableImage
from kfvision.reports.account import one_line
from kfvision.reports.gallery import Card, card
from kfvision.storage import Entry

_LONGEST_LINE = 120


def predicted_card(files: UnlabelledFiles, decision: Decision, entry: Entry, seen: Seen, *lines: str) -> Card:
    """The answer is the first line."""
    task, content = files.bundle.task, files.read(entry)
    prediction = decision.apply(json.loads(seen.prediction))
    picture = None if isinstance(content, UnreadableImage) else task.picture(content, prediction, None)
    return card(picture, entry.key, one_line(task.describe(prediction).replace("\t", " "), _LONGEST_LINE), *lines)
