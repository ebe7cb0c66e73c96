"""How reports add up, and what they are written as."""

import csv
import io
import json
import random
import re

import pytest
from support.pages import Page

from preheat import cli, report
from preheat.counters import Outcome
from preheat.report import Report, ReportError
from preheat.report.rows import Eager, Graph, Input, Kind, Line, Rank, Served, Work

HOSTILE = "=cmd|'<script>alert(1)</script><img src=x>\"\x1b[2J\u202e{{ 7 * 7 }}"


def example(seed=0, text="f", seconds=7):
    """Its times are whole numbers, so that sums do not depend on their order."""
    draw = random.Random(seed).randrange
    inputs = (Input(text, (seed,), (seed,)),)
    graph = Graph(id=str(draw(3)), name=text, file=text, calls=2, forward=Work(6, 3.0, 300), bytes=50, inputs=inputs)
    said = dict.fromkeys(("file", "function", "source", "reason", "detail", "hint"), text)
    cause = Line(text, 2, text, text)
    eager = Eager(
        **said,
        line=draw(3),
        kind=Kind.BREAK,
        cause=cause,
        operators=4,
        seconds=float(seconds),
        flops=100,
        calls={text: 4},
    )
    return Report(
        graphs=[graph],
        uncaptured=[eager],
        ranks=[Rank(job=text, rank=rank, in_graphs=graph.work, total=graph.work + eager.work) for rank in (draw(3), 9)],
        timeline=[Served(start=float(seed), seconds=1.0, frame=text, outcome=text, reason=text, causes=[text])],
        misses={text: 1},
        histograms={text: {text: [(size, 1 + draw(9)) for size in range(draw(5), 60, 2)]}},
        uncounted=[text],
        notes=[text],
    )


def test_reports_add_up_in_any_order_and_through_json(tmp_path):
    parts = [example(seed) for seed in range(12)]
    whole = sum(parts)
    assert (whole.in_graphs, whole.total) == (Work(72, 36.0, 3600), Work(120, 120.0, 4800))
    assert (len(whole.graphs), whole.graph_calls, whole.operators_fused, whole.misses) == (3, 24, 48, {"f": 12})
    assert sum(calls for _, calls in whole.histograms["f"]["f"]) == sum(
        calls for part in parts for _, calls in part.histograms["f"]["f"]
    )
    for seed in range(5):
        random.Random(seed).shuffle(parts)
        sum(parts[:5]).save(tmp_path / "first.json")
        assert (sum(parts[5:]) + report.load(tmp_path / "first.json")).to_json() == whole.to_json()
    data = json.loads(whole.to_json())
    assert data["captured"] == {"operators": 0.6, "time": 0.3, "flops": 0.75}
    ranked = sum(example(text=name, seconds=seconds) for name, seconds in (("a", 2), ("b", 9), ("c", 5)))
    assert [row["function"] for row in json.loads(ranked.to_json())["uncaptured"]] == ["b", "c", "a"]


def test_empty_report_has_every_form():
    assert json.loads(Report().to_json())["captured"] == {"operators": 0, "time": 0, "flops": 0}
    assert "Nothing ran under torch.compile" in Report().to_html()
    assert "0 graphs" in str(Report()) and Report().to_csv().count("\n") == 5


def test_variants_of_a_frame_are_told_apart_by_the_inputs_in_which_they_differ(tmp_path):
    def variant(id, name, dtype, rows):
        same = [Input("int64", (size,), (size,)) for size in range(100, 105)]
        return Report(graphs=[Graph(id=id, name=name, inputs=(*same, Input(dtype, (rows, 16), (rows, 16))))])

    calls = [("a", "f", "float32", 8), ("b", "f", "float32", 24), ("b", "f", "float32", 12)]
    sum(variant(*each) for each in [*calls, ("c", "g", "float32", 8), ("d", "g", "bfloat16", 8)]).save(
        tmp_path / "r.json"
    )
    whole = report.load(tmp_path / "r.json")
    for text in (Page(whole.to_html()).text, str(whole)):
        assert re.findall(r"\w*\[[\d., ]+\]", text) == ["[8, 16]", "[12..24, 16]", "float32[8, 16]", "bfloat16[8, 16]"]


def test_each_outcome_has_a_colour_of_its_own_in_both_schemes():
    served = [Served(start=0.0, seconds=1.0, frame="f", outcome=each) for each in (*Outcome, "left_to_torch")]
    html = Report(timeline=served).to_html()
    names = [re.search(rf"\.{each.outcome}\b[^{{]*{{ background: var\((.*?)\)", html)[1] for each in served]
    for scheme in zip(*(re.findall(rf"{name}: (#\w+)", html) for name in names), strict=True):
        assert len(set(scheme)) == len(served)
    assert html.count(f"{names[0]}: #") == 2


def test_output_s_form_follows_its_suffix_in_either_case(tmp_path):
    example().save(tmp_path / "a.json")
    assert cli.main(["report", "-o", str(tmp_path / "R.JSON"), "--combine", str(tmp_path / "a.json")]) == 0
    assert report.load(tmp_path / "R.JSON").graph_calls == 2


def test_users_names_stay_text():
    hostile = example(text=HOSTILE)
    page, harmless = Page(hostile.to_html()), Page(example().to_html())
    assert (page.tags, page.attributes.keys()) == (harmless.tags, harmless.attributes.keys())
    assert HOSTILE in page.text and not page.tags & {"script", "link", "img"} and "src" not in page.attributes
    assert Page(hostile._repr_html_()).tags == {"iframe"}
    assert all(char.isprintable() for char in str(hostile).replace("\n", "")) and "\\x1b[2J" in str(hostile)
    rows = list(csv.DictReader(io.StringIO(hostile.to_csv())))
    assert not any(cell.startswith("=") or "\x1b" in cell for row in rows for cell in row.values())
    assert rows[-1]["source"].startswith("'=cmd") and float(rows[1]["share_flops"]) == 0.75


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ("<html>", "not a report"),
        ("{}", "not a report"),
        ('{"version": 1, "uncaptured": [{"kind": 3}]}', "not a report"),
        ('{"version": 2, "uncaptured": []}', "upgrade preheat"),
    ],
)
def test_file_that_is_no_report_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "saved.json").write_text(content)
    with pytest.raises(ReportError, match=message):
        report.load(tmp_path / "saved.json")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--fail-under 0.75 --fail-under operators=60%", 0, ""),
        ("--fail-under 1", 1, "asks for 100%"),
        ("--fail-under 76", 1, "75.0% of the FLOPs"),
        ("--fail-under 0.5 --fail-under time=0.5", 1, "30.0% of the time"),
        ("-o .", 2, "it is a folder"),
        ("-o train.py", 2, "will not write"),
        ("--json a.json/b.json", 2, "no folder"),
        ("--json x --csv x", 2, "a file of their own"),
    ],
)
def test_command_combines_and_gates(tmp_path, monkeypatch, capsys, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    example(1).save("a.json"), example(2).save("b.json")
    assert cli.main(["report", "--json", "both.json", *arguments.split(), "--combine", "a.json", "b.json"]) == status
    said = capsys.readouterr().err
    assert message in said and said.count("\n") == bool(message)
    assert status == 2 or report.load("both.json").graph_calls == 4


@pytest.mark.parametrize("share", ["101", "-1", "nan", "speed=0.5", "much"])
def test_bad_share_is_refused(capsys, share):
    with pytest.raises(SystemExit):
        cli.main(["report", f"--fail-under={share}", "app.py"])
    assert "expected a share" in capsys.readouterr().err
