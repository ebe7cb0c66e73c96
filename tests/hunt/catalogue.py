"""Reads the parts that programs are made of, from the files in parts/.

A part starts with `### name word...`. Its `= ` line is the expression that it makes, its `> ` lines run in the compiled
function, and the rest runs at import. `<<old||new||newer>>` marks a place that may change between processes.
`$` becomes a serial that keeps one part's names apart from another's. MODULE becomes the name of the program's module.
"""

import re
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).with_name("parts")
MARK = re.compile(r"<<(.*?)>>")


@dataclass(frozen=True)
class Edit:
    """One alternative of one mark, both counted within a part."""

    mark: int
    alternative: int


@dataclass(frozen=True)
class Text:
    definitions: list[str]
    expression: str
    traced: list[str]


@dataclass(frozen=True)
class Part:
    role: str
    name: str
    traits: frozenset[str]
    template: str

    def __str__(self):
        return f"{self.role} {self.name}"

    @property
    def edits(self):
        marks = enumerate(MARK.findall(self.template))
        return [Edit(number, choice) for number, mark in marks for choice in range(1, mark.count("||") + 1)]

    def text(self, edit=None):
        pieces = MARK.split(self.template)
        for number, mark in enumerate(pieces[1::2]):
            pieces[2 * number + 1] = mark.split("||")[edit.alternative if edit and edit.mark == number else 0]
        lines = [line for line in "".join(pieces).splitlines() if line.strip()]
        return Text(
            definitions=[line for line in lines if not line.startswith(("= ", "> "))],
            expression=next((line[2:] for line in lines if line.startswith("= ")), ""),
            traced=[line[2:] for line in lines if line.startswith("> ")],
        )


def read(role):
    parts = []
    for block in re.split(r"^### ", (FOLDER / f"{role}s.txt").read_text(), flags=re.M)[1:]:
        title, template = block.split("\n", 1)
        name, *traits = title.split()
        parts.append(Part(role, name, frozenset(traits), template))
    return parts


PRELUDE = (FOLDER / "prelude.txt").read_text()
VALUES, WAYS, USES, FRAMES = map(read, ("value", "way", "use", "frame"))
