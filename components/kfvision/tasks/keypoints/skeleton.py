"""The joints of a dataset: their names, mirror pairs and tolerances, from the annotations and the recipe."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from kfvision.data.source.files import Label
from kfvision.errors import InputError
from kfvision.tasks.objects.annotations import Annotations, Object, clean_name

if TYPE_CHECKING:
    from kfvision.tasks.keypoints.task import KeypointsData

_COCO_PAIRS = {
    "eye": 0.025,
    "ear": 0.035,
    "shoulder": 0.079,
    "elbow": 0.072,
    "wrist": 0.062,
    "hip": 0.107,
    "knee": 0.087,
    "ankle": 0.089,
}
COCO_SIGMAS = {"nose": 0.026} | {
    f"{side}_{part}": sigma for part, sigma in _COCO_PAIRS.items() for side in ("left", "right")
}
_COCO_CHAINS = ("eye", "ear", "shoulder", "elbow", "wrist"), ("shoulder", "hip", "knee", "ankle")
COCO_LIMBS = [
    *(("nose", f"{side}_eye") for side in ("left", "right")),
    *((f"left_{part}", f"right_{part}") for part in ("eye", "shoulder", "hip")),
    *(
        (f"{side}_{one}", f"{side}_{other}")
        for side in ("left", "right")
        for chain in _COCO_CHAINS
        for one, other in pairwise(chain)
    ),
]

DEFAULT_SIGMA = 0.05
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_A-Za-z]+")
_SIDES = {"left": "left", "l": "left", "right": "right", "r": "right"}


def posed(label: Label) -> list[Object]:
    """The objects that are trained on and scored."""
    return [one for one in label["objects"] if one["joints"] and "crowd" not in one]


def model_sigmas(data: KeypointsData) -> dict[str, float]:
    """By joint, in the model's order. Until a dataset has defined the joints, they are COCO's."""
    sigmas = data.sigmas if len(data.sigmas) == len(data.joints) else [DEFAULT_SIGMA] * len(data.joints)
    return dict(zip(data.joints, sigmas, strict=True)) or COCO_SIGMAS


def define_skeleton(found: Annotations, data: KeypointsData, where: str) -> dict[str, Any]:
    """Gives the keys of `data` that the labels define. In the labels, it names the joints and adds their sigmas."""
    _forget_joints_of_dropped_classes(found, data)
    joints = _names(found, data, where)
    renamed = dict(zip(found.joints, joints, strict=True))
    sigmas = _sigmas(joints, {renamed[name]: sigma for name, sigma in found.sigmas.items()}, data, found.notes)
    for file in found.files:
        for one in file.label["objects"]:
            if one["joints"].keys() <= renamed.keys():  # any other is about to be dropped
                one["joints"] = {renamed[name]: [*at, sigmas[renamed[name]]] for name, at in one["joints"].items()}

    pairs: Sequence[tuple[str, str]] | None = data.flip_pairs
    if pairs is None:
        pairs = [(renamed[one], renamed[other]) for one, other in found.flip_pairs or ()] or pairs_by_name(joints)
    if pairs is None:
        found.notes.append(
            "It is not known which joints swap in a mirror, so nothing is mirrored. Set data.flip_pairs."
        )
    for key, listed in (("data.flip_pairs", pairs or ()), ("data.limbs", data.limbs)):
        if unknown := [name for pair in listed for name in pair if name not in joints]:
            raise InputError(f"{key} names '{unknown[0]}', but the joints are: {', '.join(joints)}.")
    if len({name for pair in pairs or () for name in pair}) < 2 * len(pairs or ()):
        raise InputError("data.flip_pairs names a joint twice. Each can swap with only one other.")
    limbs = data.limbs or [(renamed[one], renamed[other]) for one, other in found.limbs]
    return {
        "joints": joints,
        "flip_pairs": pairs and [list(pair) for pair in pairs],
        "limbs": [list(limb) for limb in limbs],
        "sigmas": [sigmas[name] for name in joints],
    }


def _forget_joints_of_dropped_classes(found: Annotations, data: KeypointsData) -> None:
    """Before the classes themselves go, since data.joints and data.sigmas are for the joints that stay."""
    dropped = set(map(clean_name, data.drop_classes))
    dropped |= {clean_name(old) for old, new in data.merge_classes.items() if clean_name(new) in dropped}
    if not dropped:
        return
    had: dict[bool, set[str]] = {False: set(), True: set()}
    for one in (one for file in found.files for one in file.label["objects"]):
        had[one["label"] in dropped].update(one["joints"], found.joints_of.get(one["label"], ()))
    gone = had[True] - had[False]
    # Numbered joints are one skeleton that all classes share.
    if had[False] and not all(map(str.isdecimal, found.joints)):
        found.joints = [name for name in found.joints if name not in gone]
        found.limbs = [limb for limb in found.limbs if gone.isdisjoint(limb)]
        found.flip_pairs = found.flip_pairs and [pair for pair in found.flip_pairs if gone.isdisjoint(pair)]
        found.sigmas = {name: sigma for name, sigma in found.sigmas.items() if name not in gone}


def _names(found: Annotations, data: KeypointsData, where: str) -> list[str]:
    own, wanted = found.joints, list(data.joints)
    is_numbered = own == [str(joint) for joint in range(len(own))]
    if not wanted:
        coco_pairs = [(str(joint), str(joint + 1)) for joint in range(1, len(COCO_SIGMAS), 2)]
        is_cocos = is_numbered and len(own) == len(COCO_SIGMAS) and found.flip_pairs == coco_pairs
        return list(COCO_SIGMAS) if is_cocos else own
    if set(wanted) == set(own):
        return own
    if not is_numbered or not len(own) == len(wanted) == len(set(wanted)):
        raise InputError(
            f"{where} has {len(own)} joints ({', '.join(own[:5])}), and data.joints or the model has {len(wanted)} "
            f"others ({', '.join(wanted[:5])}). Name them alike."
        )
    return wanted


def _sigmas(joints: list[str], annotated: dict[str, float], data: KeypointsData, notes: list[str]) -> dict[str, float]:
    if len(data.sigmas) not in (0, 1, len(joints)):
        raise InputError(
            f"data.sigmas has {len(data.sigmas)} values for {len(joints)} joints. Give one for each, or one for all."
        )
    if data.sigmas:
        return dict(zip(data.joints or joints, data.sigmas * len(joints), strict=False))
    known = {name: sigma for name in joints if (sigma := annotated.get(name) or COCO_SIGMAS.get(_plain(name)))}
    if lacking := [name for name in joints if name not in known]:
        notes.append(
            f"OKS uses a sigma of {DEFAULT_SIGMA} for {len(lacking)} joints, such as '{lacking[0]}'. "
            "data.sigmas sets others."
        )
    return known | dict.fromkeys(lacking, DEFAULT_SIGMA)


def _parts(name: str) -> tuple[str | None, str]:
    """The side, and the rest: `left_eye`, `Eye L` and `LEye` are alike."""
    words = [word.lower() for word in _WORD.findall(name)]
    sides = [at for at, word in enumerate(words) if word in _SIDES]
    sides = [at for at in sides if len(words[at]) > 1] or sides
    return (_SIDES[words.pop(sides[0])] if sides else None), "_".join(words)


def _plain(name: str) -> str:
    return "_".join(filter(None, _parts(name)))


def pairs_by_name(joints: list[str]) -> list[tuple[str, str]] | None:
    parts = {name: _parts(name) for name in joints}
    lefts = {rest: name for name, (side, rest) in parts.items() if side == "left"}
    rights = {rest: name for name, (side, rest) in parts.items() if side == "right"}
    sided = sum(side is not None for side, _ in parts.values())
    is_clear = lefts and lefts.keys() == rights.keys() and sided == 2 * len(lefts)
    return [(name, rights[rest]) for rest, name in lefts.items()] if is_clear else None
