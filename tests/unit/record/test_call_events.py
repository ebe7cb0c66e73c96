"""Both ways of being told of calls report the same."""

import contextlib
import sys
import threading

import pytest

from preheat.record.account import call_events


@pytest.fixture(params=["trace function", "monitoring"])
def listen(request, monkeypatch):
    """Makes a listener with a log of the calls of the given functions. All other code is of no interest to it."""
    if request.param == "trace function":
        monkeypatch.setattr(call_events, "_monitoring", None)
    elif not hasattr(sys, "monitoring"):
        pytest.skip("needs Python 3.12")

    def make(*functions):
        def unknown(frame):
            listener.handlers[id(frame.f_code)] = None

        def note(frame):
            log.append(frame.f_code.co_name)
            return log.append

        listener, log = call_events.listener(unknown), []
        listener.note = note
        for each in functions:
            listener.handle(each.__code__, note)
        return listener, log

    return make


def double(x):
    return 2 * x


def steps():
    with contextlib.suppress(KeyError):
        yield 1
    yield 2


def test_calls_come_with_their_results_and_each_step_of_a_generator_is_one(listen):
    listener, log = listen(double, steps)
    with listener.listening(), contextlib.suppress(TypeError):
        next(each := steps()), each.throw(KeyError), list(each), double(4), double(None)
    assert log == ["steps", 1, "steps", 2, "steps", None, "double", 8, "double", None]
    assert listener.failure is None and not listener.is_on


def test_step_of_a_generator_that_was_passed_over_reports_no_result(listen):
    listener, log = listen()
    answers = [None, log.append]
    listener.handle(steps.__code__, lambda frame: answers.pop() if answers else None)
    with listener.listening():
        list(steps())
    assert log == [1]


def test_function_that_was_of_no_interest_is_reported_to_a_later_handler_and_to_another_listener(listen):
    (outer, outer_log), (inner, inner_log) = listen(), listen(double)
    with outer.listening():
        double(1), double(2), double(3)
        with outer.paused(), inner.listening():
            double(4)
        double(5), double(6)
        outer.handle(double.__code__, outer.note)
        double(7)
    assert (outer_log, inner_log, outer.failure, inner.failure) == (["double", 14], ["double", 8], None, None)


@pytest.mark.parametrize("briefly", [True, False])
def test_pause_hides_this_thread_s_calls_and_another_thread_can_neither_be_seen_nor_pause(listen, briefly):
    listener, log = listen(double)
    is_inside, may_end = threading.Event(), threading.Event()

    def other():
        double(0)
        with listener.paused(briefly):
            is_inside.set()
            may_end.wait()

    with listener.listening():
        with listener.paused(briefly):
            double(1)
        (thread := threading.Thread(target=other)).start()
        is_inside.wait()
        double(2)
        may_end.set()
        thread.join()
    assert log == ["double", 4]


def test_error_of_a_handler_is_kept_from_the_watched_code(listen):
    listener, _ = listen()
    listener.handle(double.__code__, lambda frame: 1 / 0)
    with listener.listening():
        assert double(2) == 4
    assert type(listener.failure) is ZeroDivisionError


def test_listening_inside_a_debugger_is_a_failure(listen):
    listener, _ = listen()

    def debugger(frame, event, argument):
        with listener.listening():
            pass

    prior = sys.gettrace()
    sys.settrace(debugger)
    double(1)
    sys.settrace(prior)
    assert "debugger" in str(listener.failure)
