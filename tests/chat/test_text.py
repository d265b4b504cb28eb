import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arc.chat import text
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


@pytest.mark.parametrize(
    "stops, expected",
    [
        (["<|turn|>"], "Done."),
        ([".<|turn|>user"], "Done"),
        (["<|turn|>system", "turn"], "Done.user on"),
        ([".user"], "Done"),
    ],
)
def test_a_stop_may_spell_a_token_that_has_no_text(stops, expected):
    stream, parts = TextStream([b"Done.", b"", b"user on"], Stops(stops, {1: "<|turn|>"})), []
    for token in range(3):
        parts.append("" if stream.stopped else stream.push(token))
    assert "".join(parts) + stream.flush() == expected


def test_a_stop_that_passed_before_it_could_count_stays_passed():
    stream = TextStream([b"ab", b"c"], Stops(["b", "abcd"]))
    assert stream.push(0, may_stop=False) + stream.push(1) + stream.flush() == "abc" and not stream.stopped


def test_nearly_matching_stops_cost_a_bisection_or_two_for_each_character(monkeypatch):
    calls, bisect = [], text.bisect_left
    monkeypatch.setattr(text, "bisect_left", lambda *arguments: calls.append(1) or bisect(*arguments))
    stream = TextStream([b"a"], Stops([f"{'a' * (16 * at + 1)}b".ljust(1024, "c") for at in range(64)]))
    assert "".join(stream.push(0) for _ in range(1200)) == "a" * (1200 - 1009)
    assert 1200 <= len(calls) <= 2400
