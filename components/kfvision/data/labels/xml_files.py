"""Label files in XML, parsed safely."""

import re
from contextlib import suppress
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from kfvision.data.labels.reading import Malformed, text_of
from kfvision.data.source.files import Source
from kfvision.system.text import encoding_named

_DECLARATION = re.compile(r"<\?xml[^>]*>")


def parse_xml(source: Source, key: str, content: bytes, root_tag: str) -> Element:
    """Tags come in lower case, without their prefix.

    Entities, default attributes and namespaces can each blow a small file up, so none is expanded.
    """

    def refuse(*_: object) -> None:
        raise Malformed("there are entities or default attributes, which are not read")

    def plain(tag: str) -> str:
        return tag.rpartition(":")[2].lower()

    text = text_of(source, key, content, _declared_encoding(content))
    parser, tree = expat.ParserCreate(), TreeBuilder()
    parser.EntityDeclHandler = parser.AttlistDeclHandler = parser.SkippedEntityHandler = refuse
    parser.StartElementHandler = lambda tag, attributes: tree.start(plain(tag), attributes)
    parser.EndElementHandler = lambda tag: tree.end(plain(tag))
    parser.CharacterDataHandler = tree.data
    parser.buffer_text = True
    try:
        parser.Parse(_DECLARATION.sub("", text, 1).strip(" \r\n\t\x1a\0\ufeff"), True)
    except expat.ExpatError as error:
        raise Malformed(f"the XML is not whole ({error})") from None
    root = tree.close()
    if root.tag != root_tag:
        raise Malformed(f"there is no <{root_tag}>")
    return root


def text_at(element: Element, path: str) -> str | None:
    return (element.findtext(path) or "").strip() or None


def _declared_encoding(content: bytes) -> str | None:
    """As the parser reads it. Real UTF-16 has a byte-order mark, and some tools declare it for any file."""
    names: list[str | None] = []
    parser = expat.ParserCreate()
    parser.XmlDeclHandler = lambda version, encoding, standalone: names.append(encoding)
    with suppress(expat.ExpatError, ValueError, LookupError):  # expat decodes few encodings itself
        parser.Parse(content[:200].lstrip())
    with suppress(LookupError):
        if names and names[0] and not encoding_named(names[0]).name.startswith("utf-16"):
            return names[0]
    return None
