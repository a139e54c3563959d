"""Adding keywords to XMP. They are spliced in, so every other byte stays as it was."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from html import escape
from typing import NamedTuple
from xml.parsers import expat

RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
EMPTY = f"""<?xml version="1.0" encoding="UTF-8"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/">
 <rdf:RDF xmlns:rdf="{RDF}">
 </rdf:RDF>
</x:xmpmeta>
""".encode()
START_TAG = re.compile(rb"""<([^\s/>]+)(?:[^>"']|"[^"]*"|'[^']*')*>""")
PACKET = re.compile(rb"<x:xmpmeta.*?</x:xmpmeta>", re.DOTALL)


class Field(NamedTuple):
    prefix: str
    namespace: str
    name: str
    separator: str = ""
    """Between the levels of a hierarchy."""

    @property
    def tag(self) -> str:
        return f"{self.namespace} {self.name}"


SUBJECT = Field("dc", "http://purl.org/dc/elements/1.1/", "subject")
# darktable and digiKam ignore `dc:subject` in a file that has one of these.
HIERARCHIES = (
    Field("lr", "http://ns.adobe.com/lightroom/1.0/", "hierarchicalSubject", "|"),
    Field("digiKam", "http://www.digikam.org/ns/1.0/", "TagsList", "/"),
)


@dataclass
class Element:
    tag: str
    attributes: dict[str, str]
    start: int
    end: int = 0
    """Where its end tag starts."""
    text: str = ""
    children: list["Element"] = field(default_factory=list)

    def named(self, *tags: str) -> list["Element"]:
        return [child for child in self.children if child.tag in tags]


class Packet:
    """Raises ValueError for what is not XMP, or could not be changed safely."""

    def __init__(self, content: bytes) -> None:
        if b"\0" in content.rstrip(b"\0"):
            raise ValueError("it is not UTF-8 text")
        self.content, self.encoding = content, "utf-8"
        document = self._parse()
        roots = [r for top in (document, *document.children) for r in top.named(f"{RDF} RDF")]
        if len(roots) != 1:
            raise ValueError("it is not XMP")
        self.root = roots[0]

    def keywords(self, kind: Field) -> list[str]:
        holder = self._list(kind)
        return [item.text.strip() for item in holder.children] if holder else []

    def tagged(self, keywords: Sequence[str]) -> "Packet":
        """With those of the keywords that it lacks, in any letter case and at any level."""
        packet = self
        for kind in (SUBJECT, *filter(self._list, HIERARCHIES)):
            paths = packet.keywords(kind)
            levels = [p.split(kind.separator) if kind.separator else [p] for p in paths]
            present = {level.casefold() for path in levels for level in path}
            flat = [
                word.replace(kind.separator, "-") if kind.separator else word for word in keywords
            ]
            new = {word.casefold(): word for word in flat if word.casefold() not in present}
            packet = packet.adding(kind, list(new.values()))
        return packet

    def adding(self, kind: Field, keywords: Sequence[str]) -> "Packet":
        if not keywords:
            return self
        holder = self._list(kind)
        if holder and holder.tag != kind.tag:
            item = self._name(holder)[:-3] + "li"  # with the prefix of its Bag, Seq or Alt
            return self._inside(
                holder, "".join(f" <{item}>{escape(k)}</{item}>\n" for k in keywords)
            )
        items = "".join(f"     <rdf:li>{escape(word)}</rdf:li>\n" for word in keywords)
        if holder:
            return self._inside(holder, f'<rdf:Bag xmlns:rdf="{RDF}">\n{items}</rdf:Bag>')
        about = next((d.attributes.get(f"{RDF} about", "") for d in self.root.children), "")
        name, spaces = f"{kind.prefix}:{kind.name}", f'xmlns:{kind.prefix}="{kind.namespace}"'
        if self._name(self.root) != "rdf:RDF":
            spaces += f' xmlns:rdf="{RDF}"'
        bag = f"    <rdf:Bag>\n{items}    </rdf:Bag>\n"
        opening = f' <rdf:Description rdf:about="{escape(about)}" {spaces}>\n'
        return self._inside(
            self.root, f"{opening}   <{name}>\n{bag}   </{name}>\n  </rdf:Description>\n "
        )

    def _list(self, kind: Field) -> Element | None:
        """The field's list, or the field itself if it is empty."""
        for description in self.root.children:
            found = description.named(kind.tag)
            lists = [e for f in found for e in f.named(f"{RDF} Bag", f"{RDF} Seq", f"{RDF} Alt")]
            is_plain = any(f.text.strip() or f.children for f in found) and not lists
            if is_plain or kind.tag in description.attributes:
                raise ValueError(f"its {kind.prefix}:{kind.name} is not a list")
            if found:
                return (lists or found)[0]
        return None

    def _start_tag(self, element: Element) -> re.Match[bytes]:
        match = START_TAG.match(self.content, element.start)
        assert match
        return match

    def _name(self, element: Element) -> str:
        return self._start_tag(element)[1].decode(self.encoding)

    def _inside(self, element: Element, text: str) -> "Packet":
        tag, content = self._start_tag(element), self.content
        added = text.encode(self.encoding, "xmlcharrefreplace")
        if tag[0].endswith(b"/>"):
            closing = b"</%b>" % tag[1]
            return Packet(content[: tag.end() - 2] + b">" + added + closing + content[tag.end() :])
        return Packet(content[: element.end] + added + content[element.end :])

    def _parse(self) -> Element:
        parser, path = expat.ParserCreate(namespace_separator=" "), [Element("", {}, 0)]

        def declared(_: object, encoding: str | None, __: object) -> None:
            self.encoding = encoding or self.encoding

        def start(tag: str, attributes: dict[str, str]) -> None:
            path.append(Element(tag, attributes, parser.CurrentByteIndex))
            path[-2].children.append(path[-1])

        def end(_: str) -> None:
            path.pop().end = parser.CurrentByteIndex

        def text(characters: str) -> None:
            path[-1].text += characters

        def refuse(*_: object) -> None:
            raise ValueError("it declares a document type, which XMP forbids")

        parser.XmlDeclHandler, parser.StartDoctypeDeclHandler = declared, refuse
        parser.StartElementHandler, parser.EndElementHandler = start, end
        parser.CharacterDataHandler, parser.buffer_text = text, True
        try:
            parser.Parse(self.content.rstrip(b"\0"), True)
        except (expat.ExpatError, LookupError) as error:
            raise ValueError(str(error)) from error
        return path[0]


def embedded_keywords(picture_start: bytes) -> Packet:
    """A new sidecar with the keywords inside a picture, which it would otherwise hide."""
    sidecar = Packet(EMPTY)
    with suppress(ValueError):
        if found := PACKET.search(picture_start):
            embedded = Packet(found[0])
            for kind in (SUBJECT, *HIERARCHIES):
                sidecar = sidecar.adding(kind, embedded.keywords(kind))
    return sidecar
