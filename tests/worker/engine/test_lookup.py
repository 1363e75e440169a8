from headrace_worker.engine.paged.lookup import AcceptanceRates, Lookup


def proposed(lookup, least, most):
    return lookup.propose(len(lookup._tokens), least, most)


def test_it_goes_on_as_the_longest_match_did():
    tokens = [1, 2, 3, 4, 5, 6, 7, 9, 3, 4, 8, 8, 1, 2, 3, 4]
    assert proposed(Lookup(tokens, AcceptanceRates()), 0, 3)[0] == [5, 6, 7]


def test_it_proposes_nothing_for_new_text():
    assert proposed(Lookup(list(range(30)), AcceptanceRates()), 0, 5) == ([], 0)


def test_a_short_loop_is_proposed_beyond_the_end():
    assert proposed(Lookup([9, 1, 2, 1, 2, 1, 2], AcceptanceRates()), 0, 5)[0] == [1, 2, 1, 2, 1]


def test_it_finds_a_copy_again_after_an_edit():
    tokens = [*range(100, 140), 0, *range(100, 110)]
    lookup = Lookup(tokens, AcceptanceRates())
    assert proposed(lookup, 0, 2)[0] == [110, 111]
    tokens += [110, 7]
    assert proposed(lookup, 0, 2)[0] == []
    tokens += [112, 113]
    assert proposed(lookup, 0, 2)[0] == [114, 115]


def test_it_stops_proposing_where_matches_have_misled():
    rates, tokens = AcceptanceRates(), [1, 2, 50, 1, 2]
    lookup = Lookup(tokens, rates)
    assert proposed(lookup, 0.2, 1)[0] == [50]
    for fresh in range(100, 200):
        for token in (fresh, 1, 2):
            tokens.append(token)
            proposed(lookup, 0.2, 1)
    assert proposed(lookup, 0.2, 1)[0] == []
