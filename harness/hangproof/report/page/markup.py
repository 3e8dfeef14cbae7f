"""Build HTML as a tree. Text only ever becomes a text node or an attribute, so it cannot be markup."""

from __future__ import annotations

import xml.etree.ElementTree as ET
from collections.abc import Iterable
from typing import TypeAlias

from hangproof.report.escaping import without_controls

Element = ET.Element
Child: TypeAlias = str | Element | Iterable["Child"] | None
_LONGEST = 2000  # of one piece of text, so that the size of the page has a bound


def tag(name: str, /, *children: Child, **attributes: object) -> Element:
    """`name` may carry classes, as `p.note` does. An attribute that is None is left out."""
    name, *classes = name.split(".")
    given = {key.strip("_").replace("_", "-"): value for key, value in attributes.items()}
    given["class"] = " ".join(filter(None, classes)) or None
    element = Element(name, {key: clip(str(value)) for key, value in given.items() if value is not None})
    _append(element, children)
    return element


def verbatim(name: str, text: str) -> Element:
    """For long text, which the caller has bounded."""
    element = tag(name)
    element.text = without_controls(text)
    return element


def section(name: str, title: str, *children: Child) -> Element:
    return tag(
        "section", tag("h2", title, id=f"{name}-title"), *children, id=name, aria_labelledby=f"{name}-title"
    )


def facts(pairs: Iterable[tuple[str, Child]]) -> Element:
    return tag(
        "dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in pairs if _is_given(value))
    )


def clip(text: str, longest: int = _LONGEST) -> str:
    text = without_controls(text[: longest + 1])
    return text if len(text) <= longest else text[: longest - 1] + "…"


def serialise(element: Element) -> str:
    return ET.tostring(element, encoding="unicode", method="html")


class Budget:
    """The bytes that one part of the page may still take."""

    def __init__(self, size: int) -> None:
        self.left = size

    def admits(self, element: Element) -> bool:
        size = len(serialise(element).encode())
        if size > self.left:
            return False
        self.left -= size
        return True


def _is_given(child: Child) -> bool:
    return child is not None and child != ""


def _append(element: Element, child: Child) -> None:
    if isinstance(child, Element):
        element.append(child)
    elif isinstance(child, str):
        if len(element):
            element[-1].tail = (element[-1].tail or "") + clip(child)
        else:
            element.text = (element.text or "") + clip(child)
    elif child is not None:
        for grandchild in child:
            _append(element, grandchild)
