"""Makes a program from a seed and an index: a value, nested in ways to reach it, used in a frame."""

import difflib
import random
import re
from dataclasses import dataclass

from hunt.catalogue import FRAMES, USES, VALUES, WAYS, Edit, Part

MOST_CHANGES = 6
DEPTHS = (0, 0, 1, 1, 1, 1, 2, 2, 2, 3, 4)
# A part with a graph of its own costs a compile, which is worth ten other programs.
WEIGHTS = {"graph": 0.2, "common": 3, "any": 0.3}
OWN_USE = Part("use", "of_its_own", frozenset(), "")
# A chain is the value and its holders. The two beside the real one serve changes of identity and of shadowing.
CHAINS = {"IT": "", "OTHER": "_other", "COPY": "_copy"}


@dataclass(frozen=True)
class Change:
    part: int
    edit: Edit


@dataclass(frozen=True)
class Program:
    index: int
    # The value, the ways from the innermost outwards, the use, the frame.
    parts: list[Part]
    # For the value and each way: whether it is written out where it is needed, and not given a global name.
    inlined: list[bool]
    other: Edit
    changes: list[Change]

    @property
    def module(self):
        return f"hunted_{self.index}"

    @property
    def has_own_graph(self):
        return any("graph" in part.traits for part in self.parts)

    @property
    def is_untraced(self):
        """The compiler runs such code as often as it likes, so its side effects are no part of the answer."""
        return "untraced" in self.parts[-1].traits

    def change(self, version):
        """Version 0 is the original, and each further one differs from it by one change."""
        return self.changes[version - 1] if version else None

    def source(self, version=0):
        return _Writer(self, self.change(version)).source()

    def difference(self, version):
        lines = difflib.ndiff(self.source().splitlines(), self.source(version).splitlines())
        return "\n".join(line for line in lines if line[0] in "+-")


class _Writer:
    def __init__(self, program, change):
        self.program = program
        self.change = change
        self.lines = []
        self.written = {}

    def source(self):
        *chain, use, _ = self.program.parts
        outermost = len(chain) - 1
        self.holder(outermost, "IT")
        if use is OWN_USE:
            using = self.fill(self.text(0).traced, 0, 0)
        else:
            text = self.text(outermost + 1)
            self.define(text.definitions, outermost + 1, 0)
            using = self.fill(text.traced, outermost + 1, 0)
        reaching = [line for at in range(outermost, 0, -1) for line in self.fill(self.text(at).traced, at, at - 1)]
        for line in self.fill(self.text(outermost + 2).definitions, outermost + 2, outermost):
            block = {"REACH": reaching, "USE": using}.get(line.strip())
            self.lines += [line] if block is None else [line.removesuffix(line.strip()) + each for each in block]
        return "\n".join(self.lines).replace("MODULE", self.program.module) + "\n"

    def text(self, position, chain="IT"):
        edit = self.change.edit if self.change and self.change.part == position and chain == "IT" else None
        return self.program.parts[position].text(self.program.other if (position, chain) == (0, "OTHER") else edit)

    def holder(self, position, chain):
        """Returns the expression for one link of a chain, and writes its definitions if they are not there yet."""
        if (position, chain) not in self.written:
            text = self.text(position, chain)
            self.define(text.definitions, position, position - 1, chain)
            [expression] = self.fill([text.expression], position, position - 1, chain)
            name = f"it{position}{CHAINS[chain]}"
            if not self.program.inlined[position]:
                self.lines.append(f"{name} = {expression}")
            self.written[position, chain] = f"({expression})" if self.program.inlined[position] else name
        return self.written[position, chain]

    def define(self, lines, position, inner, chain="IT"):
        filled = self.fill(lines, position, inner, chain)
        self.lines += filled

    def fill(self, lines, position, inner, chain="IT"):
        def inner_holder(found):
            return self.holder(inner, chain if found[0] == "IT" else found[0])

        numbered = (line.replace("$", f"{position}{CHAINS[chain]}") for line in lines)
        return [re.sub(r"\b(IT|OTHER|COPY)\b", inner_holder, line) for line in numbered]


def _pick(chance, parts):
    weights = [min((WEIGHTS[trait] for trait in part.traits if trait in WEIGHTS), default=1) for part in parts]
    return chance.choices(parts, weights)[0]


def generate(seed, index):
    chance = random.Random(f"{seed} {index}")
    value = _pick(chance, VALUES)
    ways = chance.choices(WAYS, k=chance.choice(DEPTHS))
    fitting = [use for use in USES if use.traits & (value.traits | {"any"}) - {"graph"}]
    use = OWN_USE if value.text().traced and chance.random() < 0.55 else _pick(chance, fitting)
    # Untraced code that answers differently in each process is a stated limit: no check can see that it does.
    frames = [frame for frame in FRAMES if not ("by_hash" in use.traits and "untraced" in frame.traits)]
    parts = [value, *ways, use, _pick(chance, frames)]
    inlined = [chance.random() < 0.12 for _ in range(1 + len(ways))]
    changes = [Change(position, edit) for position, part in enumerate(parts) for edit in part.edits]
    changes = chance.sample(changes, min(len(changes), MOST_CHANGES))
    return Program(index, parts, inlined, chance.choice(value.edits), changes)
