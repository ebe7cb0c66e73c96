"""What a hunt found, and the counts that show whether it could have found anything."""

import collections
import re
import textwrap

from hunt.compose import generate

MISSES = ("graph_hits", "compiles", "eager_fallbacks")
COMMONEST = 8
LONGEST_ANSWER = 600


def _is_direct_hit(outcome):
    return bool(outcome.get("direct_hits")) and not any(outcome[name] for name in MISSES)


def _commonest(title, reasons):
    # Without their numbers, the reasons of different programs are the same text.
    counts = collections.Counter(re.sub(r"\d+", "N", reason)[:150] for reason in reasons)
    return [title, *(f"{count:7}  {reason}" for reason, count in counts.most_common(COMMONEST))] if counts else []


class Report:
    def __init__(self, seed, outcomes):
        self.seed = seed
        self.outcomes = outcomes
        self.recorded = [it for it in outcomes if it["step"] == "record"]
        self.unchanged = [it for it in outcomes if it["step"] == "replay" and not it["version"]]
        self.changed = [it for it in outcomes if it["version"] and "idle" not in it]
        self.usable = [it for it in self.recorded if "set_aside" not in it]
        self.stored = [it for it in self.usable if it.get("declined") == []]
        self.direct_hits = [it for it in self.unchanged if _is_direct_hit(it)]
        self.altered = [it for it in self.changed if it.get("altered")]
        self.wrong = sorted((it for it in outcomes if "wrong" in it), key=lambda it: (it["index"], it["version"]))

    def summary(self):
        hit = {it["index"] for it in self.direct_hits}
        counts = {
            f"programs from seed {self.seed}": self.recorded,
            "ran, and were not set aside": self.usable,
            "were stored whole": self.stored,
            "had only direct hits when unchanged, in a new process with another hash seed": self.direct_hits,
            "changes were tried": self.changed,
            "changes altered the answer": self.altered,
            "of those were to a program that hits when unchanged": [it for it in self.altered if it["index"] in hit],
            "changes still had only direct hits": [it for it in self.changed if _is_direct_hit(it)],
            f"WRONG answers, in {len({it['index'] for it in self.wrong})} programs": self.wrong,
        }
        stored = {it["index"] for it in self.stored}
        missed = (text for it in self.unchanged if it["index"] in stored for text in it.get("missed", [])[:1])
        lines = [
            *_commonest("Set aside:", (it["set_aside"] for it in self.outcomes if "set_aside" in it)),
            *_commonest(
                "Commonest reasons to decline:", (text for it in self.usable for text in it.get("declined", []))
            ),
            *_commonest("Commonest reasons why a stored program missed when unchanged:", missed),
            "In all:",
            *(f"{len(outcomes):7}  {label}" for label, outcomes in counts.items()),
        ]
        return "\n".join(lines)

    def findings(self, most=None):
        """Groups wrong answers by the part that changed, and shows the shortest program of each group."""
        groups = collections.defaultdict(list)
        wrong_unchanged = {it["index"] for it in self.wrong if not it["version"]}
        for outcome in self.wrong:
            if outcome["version"] and outcome["index"] in wrong_unchanged:
                continue
            program = generate(self.seed, outcome["index"])
            if change := program.change(outcome["version"]):
                title = f"a change to {program.parts[change.part]}"
            else:
                when = "unchanged" if outcome["step"] == "replay" else "while it was recorded"
                title = f"{program.parts[0]} in {program.parts[-1]}, {when}"
            groups[title].append((program, outcome))
        lines = []
        for place, (title, group) in enumerate(sorted(groups.items(), key=lambda item: -len(item[1]))):
            indices = " ".join(map(str, sorted({program.index for program, _ in group})[:12]))
            lines.append(f"=== {len(group)} wrong: {title} (programs {indices})")
            if most is None or place < most:
                lines.append(_finding(*min(group, key=lambda pair: len(pair[0].source()))))
        return "\n".join(lines)


def _finding(program, outcome):
    wrong = outcome["wrong"]
    lines = [
        f"# program {program.index}: {', '.join(map(str, program.parts))}",
        program.source().rstrip(),
        *(["# changed:", program.difference(outcome["version"])] if outcome["version"] else []),
        f"# {wrong['what']} under preheat:  {str(wrong['preheat'])[:LONGEST_ANSWER].rstrip()}",
        f"# {wrong['what']} traced afresh:  {str(wrong['fresh'])[:LONGEST_ANSWER]}",
    ]
    return textwrap.indent("\n".join(lines), "    ") + "\n"
