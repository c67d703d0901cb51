"""What a report is made of. A section holds plain text and numbers, and knows nothing of where it is printed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

# None and NaN are shown as undefined.
Cell = str | float | None


@dataclass(frozen=True)
class Paragraph:
    text: str
    tone: Literal["plain", "note", "warning"] = "plain"


@dataclass(frozen=True)
class Table:
    """A table without rows is not printed."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    # If this is given, a page shows only these words until the reader opens the table.
    folded_under: str = ""


@dataclass(frozen=True)
class Picture:
    description: str
    png: bytes


@dataclass(frozen=True)
class Gallery:
    """Pictures that stand side by side where a page is wide enough. A terminal leaves them out."""

    pictures: Sequence[Picture]


Block = Paragraph | Table | Gallery


class Section:
    """Blocks under a title. A section without blocks is not printed."""

    def __init__(self, title: str, blocks: Iterable[Block]) -> None:
        self.title = title
        self.blocks = [block for block in blocks if not isinstance(block, Table) or block.rows]


def merged(sections: Iterable[Section]) -> list[Section]:
    """Return one section for each title, at the place where that title first occurs."""
    blocks: dict[str, list[Block]] = {}
    for section in sections:
        blocks.setdefault(section.title, []).extend(section.blocks)
    return [Section(title, own) for title, own in blocks.items()]
