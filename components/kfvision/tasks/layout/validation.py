"""Turns a layout's label into a floor plan once its panorama is known, and checks that it is a room."""

from collections import Counter

import numpy as np
import shapely

from kfvision.data.labels.validation import BadLabel, SourceImage
from kfvision.data.source.files import Label
from kfvision.tasks.layout.geometry import Floats, aspect_fault, left_to_right, room_of

_USUAL_SIZE = 1024, 512  # the published text files are for this size, whatever their images have
_MOST_LEAN = 0.005  # of the width
_NOTABLE_SPREAD, _MOST_SPREAD = 1.1, 1.5  # of the highest ceiling that a corner gives, over the lowest
_FURTHEST, _HIGHEST = 1000, 50  # camera heights


def validate_label(label: Label, image: SourceImage, findings: Counter[str]) -> Label:
    if fault := aspect_fault(image.height, image.width):
        raise BadLabel(fault, "images_that_are_no_panoramas")
    has_floor = "floor" in label  # else it has two `points` for each corner, in pixels
    if (len(label["floor"]) if has_floor else len(label["points"]) // 2) < 3:
        raise BadLabel("its room has fewer than three corners")
    floor, ratio = (label["floor"], label["ratio"]) if has_floor else _from_points(label["points"], image, findings)
    floor = np.array(floor).round(6)
    floor = floor[(floor != np.roll(floor, 1, 0)).any(1)]  # some tools repeat the first corner at the end
    if len(floor) < 3 or abs(floor).max() > _FURTHEST:
        raise BadLabel(f"its room has no area, or reaches past the limit of {_FURTHEST:,} camera heights")
    if ratio > _HIGHEST:
        raise BadLabel(f"its ceiling is {ratio:.0f} camera heights up, and the limit is {_HIGHEST}; check the units")
    room = shapely.Polygon(floor)
    if not room.is_valid:
        raise BadLabel(
            "its floor polygon crosses itself; list the corners wall by wall", "polygons_that_cross_themselves"
        )
    if not room.contains(shapely.Point(0, 0)):
        raise BadLabel("the camera is not inside its floor polygon", "cameras_outside_their_room")
    findings["rooms_that_are_not_convex"] += room.area < 0.999 * room.convex_hull.area
    return {"floor": left_to_right(floor).tolist(), "ratio": round(float(ratio), 6)}


def _from_points(points: list[list[float]], image: SourceImage, findings: Counter[str]) -> tuple[Floats, float]:
    """Of two sizes that the pixels could be for, the one in which the corners agree best on the ceiling's height."""
    pairs, rooms, faults = np.reshape(points, (-1, 2, 2)), [], []
    for size in dict.fromkeys([(image.width, image.height), _USUAL_SIZE]):
        try:
            floor, ratios = room_of(_corners(pairs, size))
            rooms.append((ratios.std() / ratios.mean(), size != (image.width, image.height), floor, np.sort(ratios)))
        except BadLabel as fault:
            faults.append(fault)
    if not rooms:
        raise faults[0]
    _, is_scaled, floor, ratios = min(rooms, key=lambda room: room[:2])
    findings["corners_scaled_from_1024x512"] += is_scaled
    if ratios[-1] > _MOST_SPREAD * ratios[0]:
        raise BadLabel(
            f"its corners put the ceiling anywhere from {ratios[0]:.2f} to {ratios[-1]:.2f} camera heights up; "
            "check each y, and that they are for an image of this size"
        )
    findings["corners_that_disagree_on_the_ceiling"] += bool(ratios[-1] > _NOTABLE_SPREAD * ratios[0])
    return floor, ratios[len(ratios) // 4 : len(ratios) - len(ratios) // 4].mean()


def _corners(pairs: Floats, size: tuple[int, int]) -> Floats:
    shares = (pairs + 0.5) / size
    rows, lean = np.sort(shares[..., 1], 1), (shares[:, 1, 0] - shares[:, 0, 0] + 0.5) % 1 - 0.5
    is_leaning = abs(lean) > _MOST_LEAN
    if is_leaning.any():
        corner = is_leaning.argmax()
        raise BadLabel(
            f"the ceiling and floor points of corner {corner + 1} are {abs(lean[corner]) * size[0]:.0f} px apart in x; "
            "level the panorama, and list each corner's two points together"
        )
    is_placed = (abs(rows - (0.25, 0.75)) < 0.25).all(1) & (abs(shares[:, 0, 0] - 0.5) < 0.51)
    if not is_placed.all():
        corner = is_placed.argmin()
        raise BadLabel(
            f"corner {corner + 1} must have, in pixels of the image, one point above the horizon and one below"
        )
    return np.column_stack([shares[:, 0, 0] + lean / 2, rows])
