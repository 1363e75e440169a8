"""The rates and percentiles that a gateway makes of the totals."""

from headrace_gateway.recent import COUNTERS, HISTOGRAMS, Paces, Window


def figures(*readings):
    """For each reading of a time, a count and a histogram: the seconds covered, the rate and the median."""
    window, found = Window(), []
    for time, count, counts in readings:
        histograms = {name: {"bounds": [1, 3], "counts": counts} for name in HISTOGRAMS}
        it = window.add({"time": time} | dict.fromkeys(COUNTERS, count) | histograms)
        found.append(it and (it["seconds"], it["per_second"]["jobs"], it["percentiles"]["token_gap_seconds"]["p50"]))
    return found


def test_rates_and_percentiles_survive_a_reset():
    readings = [(0, 500, [9, 0, 0]), (2, 600, [9, 4, 0]), (3, 0, [0, 0, 0]), (4, 7, [0, 0, 1])]
    assert figures(*readings) == [None, (2, 50, 2), None, (1, 7, 3)]


def test_rates_cover_six_seconds_and_percentiles_twenty():
    found = figures((0, 0, [0, 0, 0]), *((time, 60, [2, 0, 0]) for time in range(1, 22)))
    assert [found[6], found[7], found[20], found[21]] == [(6, 10, 0.5), (6, 0, 0.5), (6, 0, 0.5), (6, 0, None)]


def test_a_silence_is_covered_once():
    readings = [(0, 0, [0, 0, 0]), (100, 300, [2, 0, 0]), (101, 301, [2, 0, 0])]
    assert figures(*readings) == [None, (100, 3, 0.5), (1, 1, None)]


def test_calls_that_overtake_one_another_are_no_reset():
    none = [0, 0, 0]
    found = figures((0, 0, none), (1, 10, none), (0.9, 9, none), (1, 10, none), (2, 40, none))
    assert found == [None, *[(1, 10, None)] * 3, (2, 20, None)]


def test_a_batchs_pace_covers_the_last_minute_or_a_longer_silence_and_is_forgotten_in_the_end():
    paces = Paces()
    readings = [(0, 0), (2, 10), (4, 20), (62, 130), (162, 180), (163, 180), (170, 180), (800, 500)]
    assert [paces.add("a", *it) for it in readings] == [None, None, 5, 2, 0.5, None, None, None]
    assert [paces.add("b", 800, 0), paces.add("a", 810, 600), paces.add("b", 810, 10)] == [None, 10, 1]
