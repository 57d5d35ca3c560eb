"""Follows the remedies in a message, as a user would who pastes them into a shell."""

import re
import shlex
from itertools import pairwise

from kfvision.storage import open_store
from kfvision.tasks import load_task
from kfvision.tasks.reading import read_labels


def offered(message):
    """The overrides of each line that offers some. They run from its first `-o` to its end."""
    choices = []
    for line in str(message).splitlines():
        if start := re.search(r"-o '?[\w.]+=", line):
            words = shlex.split(line[start.start() :])
            choices.append([value for flag, value in pairwise(words) if flag == "-o"])
    return choices


def read_data(data, recipe="classify", *overrides):
    """What the recipe finds in the data, with no image decoded."""
    return read_labels(load_task(recipe, overrides), str(data), open_store(f"{data}-scratch").child)[1]
