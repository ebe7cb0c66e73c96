import sys

import pytest
import torch

from preheat.compat import version


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (torch, "__version__", "2.10.0", "torch 2.10.0 is untested (use a release from 2.11 to 2.16)"),
        (torch, "__version__", "2.17.0+cpu", "torch 2.17.0+cpu is untested"),
        (torch, "__version__", "2.16.0.dev20260801", "torch 2.16.0.dev20260801 is untested"),
        (sys, "version_info", (3, 15, 0, "final", 0), "Python 3.15 is untested (use 3.11 to 3.14)"),
        (sys, "abiflags", "t", "free-threaded Python is untested"),
        (sys, "platform", "win32", "Windows is untested"),
    ],
)
def test_what_is_untested_is_named(monkeypatch, owner, name, value, reason):
    assert version.is_tested()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        found = version.is_tested(), version.why_untested()[: len(reason)]
    assert found == (False, reason)
