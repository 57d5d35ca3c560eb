"""Damage as a failing disk does it."""


def flip(path, place=None, bit=0):
    """By default in the middle. A negative place counts from the end."""
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if place is None else place] ^= 1 << bit
    path.write_bytes(content)


def flip_after(path, text):
    """In the byte that follows the first place where the file has this text."""
    flip(path, path.read_bytes().index(text) + len(text))


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
