"""Turns the bytes of a user's file into text. The encoding is stated, and never guessed."""

import codecs

import webencodings

from kfvision.errors import InputError

_PADDING = "\0\x1a\r\n\t "  # what some tools leave at a file's end
# Never one example alone: it would be pasted, and a wrong code page reads nearly any file without an error.
_CODE_PAGES = "Windows saves Western European text as cp1252, Central European as cp1250 and Turkish as cp1254"
_WIDE_ENCODINGS = "UTF-16 is utf-16le or utf-16be"
_NO_BREAK_SPACE_TO_SPACE = bytes.maketrans(b"\xa0", b" ")
_NOT_ASCII_TEXT = bytes([0, *range(0x80, 0xA0), *range(0xA1, 0x100)])


class Undecodable(InputError):
    """A file is not in the encoding that it is read in."""


def encoding_named(name: str) -> webencodings.Encoding:
    """By its name on the web or in Python. Raises LookupError for any other name, and for UTF-32."""
    if not name.isascii() or not name.isprintable():
        raise LookupError(name)
    encoding = webencodings.lookup(name)
    if encoding is None:
        codec = codecs.lookup(name)
        encoding = webencodings.lookup(codec.name) or webencodings.Encoding(codec.name, codec)
    if name.lower().endswith("ascii"):  # the web takes this name for Windows-1252
        return webencodings.UTF8
    if not encoding.name.startswith("utf-16") and not _extends_ascii(encoding.codec_info):
        raise LookupError(name)
    return encoding


def _extends_ascii(codec: codecs.CodecInfo) -> bool:
    """Python also has codecs such as base64 and zlib. And webencodings takes UTF-32's byte-order mark for UTF-16's."""
    try:
        return codec.decode(b"a,+1")[0] == "a,+1"
    except Exception:  # each codec has an error of its own
        return False


def decode(content: bytes, where: str, encoding: str | None = None, key: str = "", is_whole: bool = True) -> str:
    """A byte-order mark overrules `encoding`, which is UTF-8 if empty. `key` is the recipe key that can name it.

    Unless it `is_whole`, the content may end in the middle of a character.
    """
    stated = encoding_named(encoding or "utf-8")
    text: str
    try:
        if is_whole:
            text, _ = webencodings.decode(content, stated, errors="strict")
        else:
            text = webencodings.IncrementalDecoder(stated, errors="strict").decode(content)
    except UnicodeDecodeError as error:
        before = decode(content[: len(content) - len(error.object) + error.start], where, encoding, key)
        is_marked = content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        expected = "what its byte-order mark says" if is_marked else f"{encoding or 'UTF-8'} text"
        raise _refusal(where, before, f"is not {expected}", "" if is_marked else key, _CODE_PAGES) from None
    # UTF-16 without a mark, and UTF-32, are often valid in the stated encoding too, with zeros between the letters.
    if "\0" in text and "\0" in (text.rstrip(_PADDING) or text):
        cause = "holds zero bytes, as UTF-32 does, and UTF-16 without a byte-order mark"
        raise _refusal(where, text[: text.index("\0")], cause, key, _WIDE_ENCODINGS)
    return text


def _refusal(where: str, before: str, cause: str, key: str, examples: str) -> Undecodable:
    line = 1 + before.count("\n") + before.count("\r") - before.count("\r\n")
    or_name_it = f", or name the encoding that all label files are in with -o {key}=NAME. {examples}" if key else ""
    return Undecodable(f"{where}, line {line}, {cause}. Save it as UTF-8{or_name_it}.")


def ascii_in(content: bytes) -> str:
    """The ASCII characters, which are the same in all usual encodings. They tell a file's kind, and give no label."""
    return content.translate(_NO_BREAK_SPACE_TO_SPACE, _NOT_ASCII_TEXT).decode("ascii")
