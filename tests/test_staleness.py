import pytest
from support import cases

PROGRAMS = cases("changed.txt")


@pytest.mark.parametrize("name", PROGRAMS)
def test_changed_program_gets_the_right_answer_and_the_reason(project, name):
    note, source = PROGRAMS[name]
    project.write(source).run()
    again = project.run(compiler=False)
    assert (list(again.served), again.misses) == (["direct_hits"], {}), project.why()
    (project.store / "v1" / "journal.jsonl").unlink()
    changed = project.write(source, version=1).run(VERSION=1)
    if note == "hit":
        assert (changed.served, changed.misses) == (again.served, {}), project.why()
    else:
        assert changed.misses
        assert note in project.why()
