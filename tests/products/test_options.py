"""One `mx.options(...)` object serves any number of blocks."""

import concurrent.futures
import threading

import pytest

import mircuda_jax as mx
from mircuda_jax._options import current


def test_in_turn_and_nested():
    seven = mx.options(max_sms=7)
    for is_invariant in False, True:
        with mx.options(batch_invariant=is_invariant), seven:
            with mx.options(max_sms=3):
                with seven:
                    assert (current().max_sms, current().batch_invariant) == (7, is_invariant)
                assert current().max_sms == 3
            assert current().max_sms == 7
        assert current().max_sms is None
    with pytest.raises(KeyError), seven:
        raise KeyError
    assert current().max_sms is None


def test_as_a_decorator():
    @mx.options(max_sms=7)
    def seen(depth):
        return [current().max_sms, *(seen(depth - 1) if depth else [])]

    assert seen(1) == seen(1) == [7, 7]
    assert (seen.__name__, current().max_sms) == ("seen", None)


def test_from_two_threads():
    invariant = mx.options(batch_invariant=True)
    first_entered, second_entered, first_left = (threading.Event() for _ in range(3))

    def first():
        with mx.options(max_sms=1):
            with invariant:
                first_entered.set()
                assert second_entered.wait(60)
            first_left.set()
            return current()

    def second():
        assert first_entered.wait(60)
        with mx.options(max_sms=2), invariant:
            second_entered.set()
            assert first_left.wait(60)
            return current()

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        seen = [job.result() for job in [pool.submit(first), pool.submit(second)]]
    assert [(each.max_sms, each.batch_invariant) for each in seen] == [(1, False), (2, True)]
