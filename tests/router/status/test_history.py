import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmpod_router.live.records import RequestRecord
from warmpod_router.status.history import STEPS, Histories, RequestTotals


def record(**fields):
    return RequestRecord(**{"request_id": "r", "model": "m", "pod": "a:1", "status": 200, "seconds": 1.0} | fields)


def summary(*records):
    totals = RequestTotals()
    for each in records:
        totals.add(each)
    return totals.summary()


def test_the_engines_number_beats_the_prediction_and_failures_count_for_no_tokens():
    result = summary(
        record(prompt_tokens=100, predicted_tokens=80, cached_tokens=0),
        record(prompt_tokens=100, predicted_tokens=32, cached_tokens=32),
        record(prompt_tokens=200, predicted_tokens=68),
        *(record(prompt_tokens=1000, status=status) for status in (404, 429, 499, 502)),
    )
    assert (result.requests, result.errors, result.hit_rate, result.checked, result.exact) == (7, 2, 0.25, 2, 1)


@given(st.lists(st.floats(0.001, 1000), min_size=1).filter(lambda values: len(values) % 2))
def test_the_median_is_within_three_percent(latencies):
    result = summary(*(record(first_byte_seconds=seconds) for seconds in latencies))
    assert result.first_byte_p50 == pytest.approx(sorted(latencies)[len(latencies) // 2], rel=0.03)
    assert result.first_byte_p50 <= result.first_byte_p95 <= 1.03 * max(latencies)


def test_requests_slide_out_of_the_short_window_first():
    histories = Histories((120, 900))
    for now in (1000.0, 1001.5, 1004.0):
        histories.current(now).add(record())

    def requests(window, now):
        return [step.summary().requests for step in histories.steps(window, now)]

    assert requests(120, 1007.0) == [0] * (STEPS - 4) + [2, 0, 1, 0]
    assert requests(120, 1007.0)[-4:] == [2, 0, 1, 0]  # Reading counts nothing twice.
    assert sum(requests(120, 1120.0)) == 1
    assert sum(requests(900, 1120.0)) == 3


def test_names_that_clients_choose_take_a_bounded_room_and_no_refusal_is_lost():
    totals = RequestTotals()
    for number in range(1000):
        totals.add(record(pod=None, status=404, error="model_not_found", model=f"model-{number}"))
    assert len(totals.refusals) < 30
    assert totals.refusals.total() == 1000
