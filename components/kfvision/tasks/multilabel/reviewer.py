"""Reviews the tags of each image."""

from collections.abc import Sequence

from kfvision.tasks.classify.reviewer import ImageReviewer
from kfvision.tasks.reviewer import Item, Suspect


class TagReviewer(ImageReviewer):
    has_one_class = False

    def suspect(self, item: Item, suggested: Sequence[str]) -> Suspect:
        return {"label": sorted(item.classes), "suggested": sorted(suggested)}

    def describe(self, suspect: Suspect) -> str:
        label, suggested = set(suspect["label"]), set(suspect["suggested"])
        changes = {"seems to lack the tag": suggested - label, "seems wrongly tagged": label - suggested}
        return "; ".join(f"{words} {', '.join(sorted(names))}" for words, names in changes.items() if names)
