"""The results of one annotation in Label Studio, as classes and regions.

Places are in percent of the image as a browser shows it. `image_rotation` only turned the annotator's view.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from kfvision.data.labels.exports import Answer, Region
from kfvision.data.labels.reading import Malformed, number
from kfvision.data.labels.shapes import around, around_ellipse, around_turned

Result = dict[str, Any]

_PLACES = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points", "rle", "vertices", "imageDataURL")


def read_answer(results: Sequence[Result]) -> Answer:
    """A region has one result for each control that says something of it. They share its id and its place."""
    answer, by_region = Answer(is_scaled=True), defaultdict[str, list[Result]](list)
    for result in results:
        value = result.get("value")
        if not isinstance(value, dict):
            continue
        if place := [value[key] for key in _PLACES if key in value]:
            by_region[f"{result.get('id')} {place}"].append(result)
        elif not value.keys() & {"start", "sequence", "ranges"} and (choices := _choices(value)):  # those are in time
            answer.choices.setdefault(str(result.get("from_name")), []).extend(choices)
    try:
        answer.size = _size([same[0] for same in by_region.values()])
        regions = [(same[0], _read_region(same, answer.size)) for same in by_region.values()]
        answer.regions = _tie(regions, results)
    except Malformed as error:
        answer.fault = str(error)
    return answer


def _choices(value: dict[str, Any]) -> list[str]:
    """A choice in a taxonomy, or a nested one, is its path from the top."""
    chosen = value.get("choices") or value.get("taxonomy")
    paths = [one if isinstance(one, list) else [one] for one in chosen] if isinstance(chosen, list) else []
    return ["/".join(map(str, path)) for path in paths]


def _size(results: Sequence[Result]) -> tuple[float, float]:
    """Zeros if it is not known. An image that had not loaded yet is said to have one pixel."""
    for result in results:
        width, height = (number(result.get(side) or 0, side) for side in ("original_width", "original_height"))
        if width > 1 and height > 1:
            return width, height
    return 0, 0


def _read_region(results: Sequence[Result], size: tuple[float, float]) -> Region:
    """With no size, the places are shares of the image."""
    values = [result["value"] for result in results]
    lists = [listed for value in values for key, listed in value.items() if key.endswith("labels")]
    names = [name for listed in lists if isinstance(listed, list) for name in listed]
    names += [name for value in values for name in _choices(value)]
    value, label = values[0], str(names[0]) if names else ""
    width, height = size if all(size) else (1, 1)

    def point(x: Any, y: Any) -> tuple[float, float]:
        what = f"the place of a '{label}'"
        return number(x, what) * width / 100, number(y, what) * height / 100

    rotation = number(value.get("rotation") or 0, f"the rotation of a '{label}'")
    if not all(size) and (rotation or "rle" in value):
        raise Malformed(f"a '{label}' is rotated or painted, and has no original_width and original_height")
    match value:
        case {"x": x, "y": y, "width": across, "height": down}:
            (left, top), (across, down) = point(x, y), point(across, down)
            return Region("box", label, around_turned([left, top, left + across, top + down], rotation, (left, top)))
        case {"x": x, "y": y, "radiusX": across, "radiusY": down}:
            return Region("outline", label, around_ellipse(*point(x, y), *point(across, down), rotation))
        case {"x": x, "y": y}:
            label = label or str(results[0].get("from_name"))
            return Region("point", label, joints={label: [*point(x, y), 2]})
        case {"points": [_, *_] as points} if all(isinstance(one, list) and len(one) == 2 for one in points):
            return Region("outline", label, around(point(x, y) for x, y in points))
        case {"rle": list(code)}:
            return Region("outline", label, _around_mask(code, int(width)))
    raise Malformed(f"a '{label}' is no rectangle, polygon, ellipse, brush mask or keypoint")


def _tie(regions: Sequence[tuple[Result, Region]], results: Sequence[Result]) -> list[Region]:
    """A keypoint belongs with its parent in the list of regions, or else with what a relation joins it to."""
    kinds = {str(result["id"]): region.kind for result, region in regions if result.get("id")}
    if "point" not in kinds.values():
        return [region for _, region in regions]
    parents = {str(result.get("id")): str(result["parentID"]) for result, _ in regions if result.get("parentID")}
    links = [(child, parent) for child, parent in parents.items() if kinds.get(child) == "point"]
    placed = {child for child, _ in links}
    for result in results:
        ends = str(result.get("from_id")), str(result.get("to_id"))
        if any(kinds.get(end) == "point" and end not in placed for end in ends):
            links.append(ends)
    from scipy.cluster.hierarchy import DisjointSet  # it is slow to load, and every recipe loads this module

    tied = DisjointSet(end for link in links for end in link)
    for link in links:
        tied.merge(*link)
    groups = {key: tied[key] for key in tied}
    return [region._replace(group=groups.get(str(result.get("id")), "")) for result, region in regions]


def _around_mask(code: list[Any], width: int) -> list[float]:
    corners = []
    try:
        for start, end in _painted_runs("".join(f"{byte:08b}" for byte in bytes(code))):
            (top, left), (bottom, right) = divmod(start, width), divmod(end - 1, width)
            corners += [(left, top), (right + 1, bottom + 1)] if top == bottom else [(0, top), (width, bottom + 1)]
    except (TypeError, ValueError):
        raise Malformed("a brush mask is not whole") from None
    return around(corners or [(0, 0)])


def _painted_runs(bits: str) -> Iterator[tuple[int, int]]:
    """The first pixel of each run that is not transparent, and the one after its last. A pixel has four values."""
    position = 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)

    total, value_bits = take(32), take(5) + 1
    length_bits = [take(4) + 1 for _ in range(4)]
    at = 0
    while at < total:
        is_repeated, length = take(1), take(length_bits[take(2)]) + 1
        for count in [length] if is_repeated else [1] * length:
            if take(value_bits) and (at + count) // 4 > at // 4:  # the run holds a pixel's fourth value, its alpha
                yield at // 4, (at + count) // 4
            at += count
