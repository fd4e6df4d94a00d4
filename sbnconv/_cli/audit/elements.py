"""Builds HTML and SVG as a tree, so that text from a file can only ever be text."""

from xml.etree.ElementTree import Element

from sbnconv._text import printable


def element(tag: str, *content: Element | str, **attributes: str | float) -> Element:
    """`class_` gives `class`, and `text_anchor` gives `text-anchor`."""
    node = Element(tag)
    for name, value in attributes.items():
        text = printable(value) if isinstance(value, str) else f"{round(value, 2):g}"
        node.set(name.rstrip("_").replace("_", "-"), text)
    for part in content:
        if isinstance(part, Element):
            node.append(part)
        elif len(node):
            node[-1].tail = (node[-1].tail or "") + printable(part)
        else:
            node.text = (node.text or "") + printable(part)
    return node
