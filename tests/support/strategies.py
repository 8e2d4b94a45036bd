"""Values for property tests."""

from hypothesis import strategies as st


def json_values(names=None, words=None):
    """`names` and `words` steer keys and strings towards those that the code under test looks for."""
    text = st.text(max_size=6)
    leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | text
    leaves = leaves | st.sampled_from(words) if words else leaves
    keys = st.sampled_from(names) if names else text
    return st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=12)
