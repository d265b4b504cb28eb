import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arc.chat.text import Stops, TextStream

seeded = settings(max_examples=200, derandomize=True, deadline=None)


def run(pieces, stops=()):
    stream, parts = TextStream(pieces, Stops(stops)), []
    for token in range(len(pieces)):
        parts.append(stream.push(token))
        if stream.stopped:
            break
    return [*parts, stream.flush()], stream.stopped


@seeded
@given(
    st.lists(st.binary(max_size=3) | st.sampled_from([b"\xf0\x9f", b"\xab", b"\xa0", b"\xe9\xbe", b"\x9c"]))
)
def test_any_bytes_decode_as_they_would_whole(pieces):
    assert "".join(run(pieces)[0]) == b"".join(pieces).decode(errors="replace")


@seeded
@given(st.lists(st.text("abé", max_size=3)), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_the_text_ends_before_the_stop_that_completes_first(pieces, stops):
    whole = "".join(pieces)
    ends = [(whole.index(stop) + len(stop), whole.index(stop)) for stop in stops if stop in whole]
    parts, stopped = run([piece.encode() for piece in pieces], stops)
    assert ("".join(parts), stopped) == ((whole[: min(ends)[1]], True) if ends else (whole, False))


@pytest.mark.parametrize("last, released", [(b"x", "Ex"), (b"E", "E"), (b"N", "")])
def test_only_what_could_become_a_stop_is_held(last, released):
    assert run([b"ok E", last], ["END"])[0][:2] == ["ok ", released]
