"""Damage for the property tests."""

from hypothesis import strategies as st


@st.composite
def flipped(draw, content, start=0, end=None):
    """One bit flipped, anywhere from `start` to `end`."""
    place = draw(st.randoms(use_true_random=True)).randrange(start, end or len(content))
    return content[:place] + bytes([content[place] ^ 1 << draw(st.integers(0, 7))]) + content[place + 1 :]


@st.composite
def mutations(draw, content):
    """A flipped bit, a cut end, or a few bytes replaced."""
    place = draw(st.randoms(use_true_random=True)).randrange(len(content))
    replaced = st.binary(min_size=1, max_size=4).map(lambda new: content[:place] + new + content[place + len(new) :])
    return draw(st.one_of(flipped(content), st.just(content[:place]), replaced))
