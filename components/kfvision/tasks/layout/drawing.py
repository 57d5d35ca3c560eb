"""The walls' edges on the panorama, and the floor plan beside it. The label is white."""

import numpy as np
from PIL import Image, ImageDraw

from kfvision.tasks.layout.geometry import corners_of, depths_of, rows_of
from kfvision.tasks.layout.metric import Room
from kfvision.tasks.objects.drawing import LABEL_COLOUR

_PREDICTION_COLOUR = "lime"
_COLUMNS = 1024
_MOST_DRAWN_CORNERS = 40


def layout_picture(panorama: Image.Image, prediction: Room | None, label: Room | None) -> Image.Image:
    rooms = {colour: room for colour, room in ((LABEL_COLOUR, label), (_PREDICTION_COLOUR, prediction)) if room}
    width, height = panorama.size
    draw = ImageDraw.Draw(picture := Image.new("RGB", (width + height, height), "#222"))
    picture.paste(panorama)
    line, centre = max(1, round(height / 170)), np.array([width + height / 2, height / 2])
    scale = 0.45 * height / max(abs(np.array(room["floor"])).max() for room in rooms.values())
    for colour, room in rooms.items():
        depths, corners = depths_of(room["floor"], _COLUMNS), corners_of(room["floor"], room["ratio"])
        for rows in rows_of(depths, room["ratio"]).T:
            points = np.column_stack([(np.arange(_COLUMNS) + 0.5) / _COLUMNS * width, rows * height])
            draw.line(points.ravel().tolist(), colour, line)
        for (x, top, bottom), place in zip(corners, room["floor"], strict=True):
            around = depths.take(int(x * _COLUMNS) + np.arange(-1, 2), mode="wrap")
            if len(corners) <= _MOST_DRAWN_CORNERS and np.hypot(*place) < 1.03 * around.max():  # not a hidden one
                draw.line([x * width, top * height, x * width, bottom * height], colour, max(1, line // 2))
        plan = centre + np.array([*room["floor"], room["floor"][0]]) * (scale, -scale)
        draw.line(plan.ravel().tolist(), colour, line, "curve")
    draw.circle(centre.tolist(), 2 * line, "orange")
    return picture
