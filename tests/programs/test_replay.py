import pytest
from support import cases

PROGRAMS = cases("replayed.txt")


@pytest.mark.table
@pytest.mark.parametrize("name", PROGRAMS)
def test_second_run_needs_no_tracing_and_no_compiler(project, name):
    cold = project.write(PROGRAMS[name][1]).run()
    assert "not stored" not in project.why()
    warm = project.run(compiler=False)
    assert (warm.misses, warm.report["traced"]) == ({}, 0), project.why()
    assert warm.served == {"direct_hits": sum(cold.served.values())}
