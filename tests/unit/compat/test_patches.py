import inspect
import re
from pathlib import Path

import pytest
import torch

import preheat
from preheat.compat import patches
from preheat.compat.patches import Patch

TABLES = {name: held for name, held in vars(patches).items() if name.isupper() and isinstance(held, Patch | dict)}
ALL = [patch for held in TABLES.values() for patch in (held.values() if isinstance(held, dict) else [held])]


@pytest.mark.parametrize("patch", ALL, ids=lambda patch: ".".join([*patch.classes[:1], patch.name]))
def test_patched_place_exists_in_this_torch(patch):
    if torch.__version__ >= patch.until:
        assert hasattr(patch.owner, patch.name), "torch no longer has its own"
    elif not patch.applies:
        with pytest.raises((ImportError, AttributeError)):
            getattr(patch.owner, patch.name)
    elif not patch.is_added:
        assert hasattr(patch.owner, patch.name)
    elif patch in patches.ARTIFACT_LISTS.values():
        # torch adds the same property once the module of that kind of artifact is imported.
        assert isinstance(patch.owner().artifacts, dict)
    else:
        makers = "".join(
            map(inspect.getsource, filter(inspect.isfunction, (it.__init__ for it in patch.owner.__mro__)))
        )
        assert re.search(rf"self\.{patch.name}\b[^=\n]* = ", makers)


def test_every_patch_in_the_table_is_used():
    source = "".join(file.read_text() for file in Path(preheat.__file__).parent.rglob("*.py"))
    assert [name for name in TABLES if f"patches.{name}" not in source] == []


class Base:
    inherited = "base's"


class Owner(Base):
    own = "own"


@pytest.mark.parametrize("name", ["own", "inherited", "absent"])
def test_replacement_is_undone_exactly_when_the_block_raises(name):
    before = dict(vars(Owner))
    with pytest.raises(KeyError), Patch(__name__, ("Renamed", "Owner"), name).replaced("patched"):
        assert getattr(Owner, name) == "patched"
        raise KeyError
    assert dict(vars(Owner)) == before
