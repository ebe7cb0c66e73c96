"""Among many entries under one key, a lookup reads the few whose names have its hint."""

import msgspec
import pytest

from preheat.entry import hints, records
from preheat.entry.hints import Hint
from preheat.entry.target import Target
from preheat.store.objects import record_key


@pytest.mark.parametrize(("dynamic_dims", "sizes"), [(0, 37), (2, 0)])
def test_name_of_an_entry_has_its_hint(dynamic_dims, sizes):
    plain = records.Entry(
        name="f",
        action=records.Action.RUN,
        code="c",
        created=1,
        target=Target("t", "p", "s"),
        dynamic_dims=dynamic_dims,
    )
    entry = hints.hinted(plain, Hint(201, 37))
    assert Hint.in_name(record_key(entry.kind, "lookup", records.encode(entry))) == Hint(201, sizes)
    assert msgspec.structs.replace(entry, nonce=b"") == plain
