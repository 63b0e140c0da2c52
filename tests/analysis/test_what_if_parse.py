"""How what-ifs are written."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpjobs.analysis.what_if.parse import WhatIfChanges, as_typed, parse_changes

COUNTS = dict.fromkeys(("accumulate", "workers", "servers", "nodes"), st.integers(1, 1024))
CHANGES = st.fixed_dictionaries({"compress": st.sampled_from(["fp16", "bf16"])}, optional=COUNTS)
BITS = {"bit": 1, "Bit/s": 1, "bps": 1, "b/s": 1, "bE": 1, "B": 8, "B/s": 8, "byte/s": 8}


@given(CHANGES, st.sampled_from([",", " ", ", ", "\n"]), st.sampled_from(["=", " = "]), st.booleans())
def test_every_way_to_give_several_means_the_same(changes, between, equals, is_upper):
    words = [f"{key}{equals}{value}" for key, value in changes.items()]
    words = [word.upper() if is_upper else word for word in words]
    for given_as in (changes, words, between.join(words), words * 2):
        assert parse_changes(as_typed(given_as)) == WhatIfChanges(**changes)


@given(st.integers(1, 10**6), st.sampled_from(list(enumerate(["", "k", "M", "g", "T"]))), st.sampled_from(list(BITS)))
def test_a_rate_is_in_bytes_only_by_a_capital_b_or_the_word(hundredths, prefix, unit):
    power, letter = prefix
    rate = parse_changes(as_typed(f"bandwidth={hundredths / 100} {letter}{unit}")).bandwidth
    assert rate == pytest.approx(hundredths / 100 * 1000**power * BITS[unit] / 8)
