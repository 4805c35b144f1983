from sidecar.terms.words import shortlist


def test_a_shortlist_keeps_the_order_drops_repeats_and_counts_the_rest():
    assert shortlist(["b", "a", "b", 3], limit=3) == "b, a, 3"
    assert shortlist(iter("babcd"), limit=2) == "b, a and 2 more"
    assert shortlist([]) == "none"
