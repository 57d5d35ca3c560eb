"""Which images without a label file show no object, and which are merely not labelled."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Literal

from kfvision.data.labels.nearby import folder_of, upwards
from kfvision.data.labels.split_lists import Declared
from kfvision.data.labels.strays import is_named_like_negatives
from kfvision.data.source.beside import is_derived_name
from kfvision.data.source.files import Found, LabelledFile, Source
from kfvision.errors import InputError, option, printable
from kfvision.storage import Entry

MissingLabels = Literal["auto", "negatives", "ignore"]

_VERSION = re.compile(r"(.+)[-_.]([a-z]+)\.(\w+)")
_FEWEST_TO_ASK = 5


def add_negatives(
    source: Source, found: Found, declared: Declared, rule: MissingLabels, are_negatives_by_default: bool = False
) -> None:
    """By YOLO's rule, an image with no label file shows nothing if others in its folder have one."""
    labelled = {file.entry for file in found.files}
    counts = Counter(map(folder_of, labelled))
    sure, beside, apart = _without_label_files(source, found, declared)
    if rule == "auto" and not are_negatives_by_default:
        beside = {}
    unsure = [one for images in beside.values() for one in images]
    doubts = [(f"in {folder or '.'}/", images, counts[folder]) for folder, images in beside.items()]
    doubts.append(("in the labelled folders", unsure, len(labelled)))
    if len(apart) > len(labelled):
        doubts.append(("that are declared as data", apart, len(labelled)))
        unsure = unsure + apart
    else:
        sure += apart
    for where, images, others in doubts if rule == "auto" else ():
        ask_if_most(source, images, others, f"{where} have no label file")
    negatives = sorted(sure if rule == "ignore" else sure + unsure)
    if negatives:
        example = printable(negatives[0].key)
        found.notes.append(
            f"Images with no label file count as showing no object: {len(negatives):,}, such as {example}."
        )
    found.files += [LabelledFile(one, {"relative": True, "objects": []}, declared.split_of(one)) for one in negatives]


def ask_if_most(source: Source, unlabelled: Collection[Entry], labelled: int, what: str) -> None:
    """A few images without labels show no object. If most have none, the work may be unfinished."""
    if len(unlabelled) > labelled and len(unlabelled) >= _FEWEST_TO_ASK:
        raise InputError(
            f"In {printable(source.store.uri)}, {len(unlabelled):,} of the {len(unlabelled) + labelled:,} images "
            f"{printable(what)}, such as {printable(min(unlabelled).key)}. Say what they are:"
            f"\n  they show no object: {option('data.missing_labels', 'negatives')}"
            f"\n  they are not labelled, and are to be left out: {option('data.missing_labels', 'ignore')}"
        )


def _without_label_files(
    source: Source, found: Found, declared: Declared
) -> tuple[list[Entry], dict[str, list[Entry]], list[Entry]]:
    """Those in folders named like negatives, those beside labelled images by folder, and those declared elsewhere."""
    folders, has_label_file = {folder_of(file.entry) for file in found.files}, set(declared.labelled)
    above = {one for folder in folders for one in upwards(folder)}
    splits = {file.given_split or "train" for file in found.files}  # a split with no label at all is just not labelled
    suffixes = dict(image.key.rpartition(".")[::2] for image in has_label_file)
    named, beside, apart = [], defaultdict(list), []
    for image in source.media:
        if image in has_label_file or printable(image.key) in found.missing or not declared.has(image):
            continue
        folder, split = folder_of(image), declared.split_of(image) or "train"
        if split not in splits or _is_made_from_another(image.key, suffixes):
            continue
        near = map(posixpath.split, upwards(folder)[:2])
        if any(parent in above and is_named_like_negatives(name) for parent, name in near):
            named.append(image)
        elif folder in folders:
            beside[folder].append(image)
        elif image in declared.wholly_unlabelled and split != "test":
            apart.append(image)
    return named, beside, apart


def _is_made_from_another(key: str, suffixes: Mapping[str, str]) -> bool:
    """As a_pred.jpg and a_seg.png are from a.jpg. `suffixes` has those of the labelled images, by the rest."""
    parts = _VERSION.fullmatch(key)
    return bool(parts and parts[1] in suffixes and (is_derived_name(parts[2]) or parts[3] != suffixes[parts[1]]))
