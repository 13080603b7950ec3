"""Work spread over threads gives what a loop gives, in bounded memory, and leaves no thread behind."""

import threading

import pytest

from gemlet.pipeline import run_pipeline


@pytest.mark.parametrize(("threads", "in_flight"), [(1, 2), (2, 2), (4, 8)])
def test_every_item_is_taken_and_few_are_in_flight(threads, in_flight):
    taken = []

    def items():
        for number in range(200):
            assert number - len(taken) < in_flight
            yield number

    run_pipeline(items(), lambda number: -number, taken.append, threads=threads, in_flight=in_flight)
    assert sorted(taken) == list(range(-199, 1))


@pytest.mark.parametrize("stage", range(3))
def test_an_error_in_any_stage_is_raised_after_the_threads_have_ended(stage):
    def failing(number):
        if number == 20:
            raise KeyboardInterrupt
        return number

    before = set(threading.enumerate())
    first, work, take = (failing if index == stage else int for index in range(3))
    with pytest.raises(KeyboardInterrupt):
        run_pipeline(map(first, range(100)), work, take, threads=4, in_flight=8)
    assert set(threading.enumerate()) <= before


def test_where_no_thread_can_start_the_caller_does_the_work(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    taken = []
    run_pipeline(range(5), str, taken.append, threads=4, in_flight=8)
    assert taken == list("01234")
