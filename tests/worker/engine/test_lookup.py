from headrace_worker.engine.paged.lookup import Lookup, Odds


def test_it_goes_on_as_the_longest_match_did():
    tokens = [1, 2, 3, 4, 5, 6, 7, 9, 3, 4, 8, 8, 1, 2, 3, 4]
    assert Lookup(tokens, Odds()).guesses(0, 3)[0] == [5, 6, 7]


def test_it_guesses_nothing_for_new_text():
    assert Lookup(list(range(30)), Odds()).guesses(0, 5) == ([], 0)


def test_a_short_loop_is_guessed_beyond_the_end():
    assert Lookup([9, 1, 2, 1, 2, 1, 2], Odds()).guesses(0, 5)[0] == [1, 2, 1, 2, 1]


def test_it_finds_a_copy_again_after_an_edit():
    tokens = [*range(100, 140), 0, *range(100, 110)]
    lookup = Lookup(tokens, Odds())
    assert lookup.guesses(0, 2)[0] == [110, 111]
    tokens += [110, 7]
    assert lookup.guesses(0, 2)[0] == []
    tokens += [112, 113]
    assert lookup.guesses(0, 2)[0] == [114, 115]


def test_it_stops_guessing_where_matches_have_misled():
    odds, tokens = Odds(), [1, 2, 50, 1, 2]
    lookup = Lookup(tokens, odds)
    assert lookup.guesses(0.2, 1)[0] == [50]
    for fresh in range(100, 200):
        for token in (fresh, 1, 2):
            tokens.append(token)
            lookup.guesses(0.2, 1)
    assert lookup.guesses(0.2, 1)[0] == []
