import pytest

from arc.bench.cells import Arrival
from arc.bench.trace import read_trace
from arc.types.errors import UsageError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
ROWS = "2024-03-31 23:59:59.2500000,120,7\n2024-04-01 00:00:01.7500000,2500,30\n"
EXPECTED = [Arrival(0, 120, 7), Arrival(2.5, 2500, 30)]


@pytest.fixture
def read(tmp_path):
    def read(content, rows=None):
        path = tmp_path / "trace.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, rows)

    return read


@pytest.mark.parametrize(
    "content",
    [
        HEADER + ROWS,
        "\ufeff" + (HEADER + ROWS).replace("\n", "\r\n"),
        (HEADER + ROWS).replace(",", "\t").encode("utf-16"),
        (HEADER + ROWS).replace(",", ";").replace(".", ","),
        (HEADER + ROWS).replace(",", " | "),
        "Traffic, March\n\n" + HEADER.lower() + ",,\n" + ROWS.replace("\n", "\n\n"),
        HEADER + ROWS.replace("\n", "\n" + HEADER),
        HEADER + "".join(reversed(ROWS.splitlines(keepends=True))),
        HEADER + ROWS.replace(",2500,", ',"2,500",').replace(",120,", ",1.2E+02,").replace(",7", ",7.0"),
        HEADER + "31/03/2024 11:59:59.25 PM,120,7\n01/04/2024 12:00:01.75 AM,2500,30",
        HEADER + "2024-03-31T23:59:59.25Z,120,7\n2024-04-01T02:00:01.75+02:00,2500,30",
        HEADER + "2024-03-31 23:59:59.25 PM+00,120,7\n2024-03-31 23:30:01.75-0030,2500,30",
        HEADER + "2024-03-31 23:59:57.500000001,120,7\n2024-03-31 24:00:00,2500,30",
        "Cost, USD;time;prompt tokens;output tokens\n0,1;10;120;7\n0,2;12,5;2500;30",
        "id,Output tokens,prompt_tokens,Time\na,7,120,10\nb,30,2500,12.5",
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == EXPECTED


def test_a_slice_starts_at_its_own_first_request(read):
    assert read(HEADER + ROWS, "1:") == [Arrival(0, 2500, 30)]
    with pytest.raises(UsageError, match="within 0:2"):
        read(HEADER + ROWS, "0:3")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ROWS, "no line names the columns"),
        (HEADER, "no request"),
        (HEADER + ROWS + "Total,2620,37", "line 4: 'Total' is not a time"),
        (HEADER + "0,-5,7", "line 2: '-5' is not a number of tokens"),
        (HEADER + "0,1,1\n1e999,1,1", "is not a time"),
        (HEADER + "2024-03-31 23:79:00,1,1", "line 2: '2024-03-31 23:79:00' is not a time"),
        (HEADER + f"0,{'9' * 400},7", "line 2: '9+' is not a number of tokens"),
        (HEADER + "0,1.000,7", "line 2: '1.000' could be read two ways"),
        (HEADER + "0,2,500,7", "line 2 has 4 fields"),
        (HEADER + "01/02/2024 10:00:00,1,1\n01/03/2024 10:00:00,1,1", "day-first or month-first"),
    ],
)
def test_what_cannot_be_read_is_named(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)
