"""Generated scenes of a camera that never moves."""

import io
import math

import numpy as np
from PIL import Image, ImageDraw

from helpers import encoded, texture

OBJECT_COLOURS = [(200, 40, 40), (40, 160, 60), (40, 60, 200), (230, 230, 230), (25, 25, 25), (210, 190, 60)]


def background(kind, size, seed=0):
    if kind == "plain":
        return Image.new("RGB", size, (120, 125, 130))
    if kind == "shaded":
        return Image.linear_gradient("L").resize(size).point(lambda level: 80 + level // 3).convert("RGB")
    return texture(seed, *size)


def with_object(ground, centre, colour, share=0.003):
    """A disc that covers this share of the area."""
    scene, (x, y), radius = ground.copy(), centre, math.sqrt(share * ground.width * ground.height / math.pi)
    ImageDraw.Draw(scene).ellipse((x - radius, y - radius, x + radius - 1, y + radius - 1), fill=colour)
    return scene


def with_noise(scene, levels, random):
    if not levels:
        return scene
    noise = random.standard_normal((scene.height, scene.width, 3), np.float32) * levels
    return Image.fromarray((np.asarray(scene) + noise).round().clip(0, 255).astype(np.uint8))


def scenes(count, ground, seed, noise=0, colours=OBJECT_COLOURS):
    """Each has one object, and no two have it in the same colour and place."""
    random = np.random.default_rng(seed)
    width, height = ground.width * 9 // 10, ground.height * 9 // 10
    for choice in random.choice(width * height * len(colours), count, replace=False).tolist():
        place, colour = divmod(choice, len(colours))
        centre = place % width + ground.width // 20, place // width + ground.height // 20
        yield with_noise(with_object(ground, centre, colours[colour]), noise, random)


def halved(content):
    """The file at half its size, as a JPEG of quality 60."""
    image = Image.open(io.BytesIO(content)).convert("RGB")
    return encoded(image.resize((image.width // 2, image.height // 2)), "JPEG", quality=60)
