"""Which side a sample is on. It follows from the sample or its group alone, so no other file can move it."""

import hashlib
import re
from dataclasses import dataclass
from functools import lru_cache

SPLITS = ("train", "val", "test")

_WORDS = {
    "train": "train(ing)?",
    "val": "val(id(ation)?)?|dev|eval(uation)?",
    "test": "test(ing)?|holdout",
}


@lru_cache(maxsize=4096)
def split_named(folder: str) -> str | None:
    """The split that a word in a folder's name stands for: `Validation`, `test_dir`, `seg_train`, `val2017`..."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", folder)]
    if "test" in words:  # COCO's and VisDrone's test-dev
        words = [word for word in words if word != "dev"]
    named = [
        split
        for split, names in _WORDS.items()
        if any(re.fullmatch(f"({names})(set|data|images)?", word) for word in words)
    ]
    return named[0] if named else None


@dataclass(frozen=True)
class SplitRule:
    given: frozenset[str]  # the splits that the user's data names
    val_share: float
    test_share: float

    def carved_share(self, split: str) -> float:
        """The share of the files without a given side that goes to val or to test; 0 if the data gives that split."""
        if split == "test":
            return 0 if self.given & {"val", "test"} else self.test_share
        return 0 if self.given >= {"val", "test"} else self.val_share

    def split_of(self, key: bytes, given_split: str | None, group: str | None = None) -> str:
        val_acts_as_test = "val" in self.given and "test" not in self.given
        if given_split == "test" or (given_split == "val" and val_acts_as_test):
            return "test"
        if given_split == "val":
            return "val"
        # Test and val take opposite ends, so that changing one share leaves the other split as it is.
        position = (
            int.from_bytes((hashlib.sha256(group.encode(errors="replace")).digest() if group else key)[:8]) / 2**64
        )
        if position < self.carved_share("test"):
            return "test"
        if self.carved_share("val") and position >= 1 - self.carved_share("val"):
            return "val"
        return "train"
