"""Results that are kept for each object."""

import weakref

from preheat import lazy


def test_result_is_kept_by_identity_and_goes_with_its_object():
    class Result:
        pass

    recall = lazy.per_object(lambda code: Result())
    first, equal = compile("1", "", "eval"), compile("1", "", "eval")
    assert first == equal and recall(first) is recall(first) is not recall(equal)
    kept = weakref.ref(recall(first))
    del first
    assert kept() is None
