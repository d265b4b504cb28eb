"""Reading a trace of arrival times and lengths, however a spreadsheet or an editor saved it."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timezone
from itertools import product
from pathlib import Path

from msgspec.structs import replace

from arc.bench.cells import Arrival
from arc.system.textfile import read_text
from arc.types.errors import UsageError

# Names are compared in lower case, by their letters alone. The first of each is the Azure LLM trace's.
COLUMNS = (
    ("timestamp", "time", "seconds", "arrival", "arrivaltime", "arrivedat"),
    ("contexttokens", "prompttokens", "inputtokens", "requesttokens"),
    ("generatedtokens", "outputtokens", "completiontokens", "responsetokens"),
)
MAX_COUNT_CHARACTERS = 30
SEPARATORS = ",;\t| "
DATE_FORMS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%d %b %Y", "%b %d %Y", "%d %B %Y")
# The seconds are required: a spreadsheet that drops them has destroyed the trace.
TIMESTAMP = re.compile(
    r"(?P<date>.{1,40}?)[T ,]+(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d):(?P<second>([0-5]\d|60)([.,]\d+)?)"
    r" ?(?P<half>[AP]M)? ?(Z|UTC|(?P<zone>[+-]\d\d:?(\d\d)?))?",
    re.IGNORECASE,
)


def read_trace(path: Path, rows: str | None = None) -> list[Arrival]:
    """Reads the requests in order of arrival, the first at 0 s. `rows` is START:STOP in that order."""
    try:
        table = dict(_rows(read_text(path)))
        if not table:
            raise ValueError("there is no request under its header")
        times = _times({line: time for line, (time, _, _) in table.items()})
        trace = [
            Arrival(times[line], _count(line, prompt), _count(line, output))
            for line, (_, prompt, output) in table.items()
        ]
    except (ValueError, csv.Error) as error:
        raise UsageError(f"{path}: {error}") from None
    chosen = sorted(trace, key=lambda row: row.seconds)[_slice(rows, len(trace))]
    return [replace(row, seconds=round(row.seconds - chosen[0].seconds, 6)) for row in chosen]


def _slice(rows: str | None, count: int) -> slice:
    match = re.fullmatch(r"(\d*):(\d*)", rows or ":")
    if match and (start := int(match[1] or 0)) < (stop := int(match[2] or count)) <= count:
        return slice(start, stop)
    raise UsageError(f"--trace-rows takes START:STOP within 0:{count}, not {rows!r}")


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each request's line number, and its fields in the order of `COLUMNS`."""
    lines = text.replace("\ufeff", "").split("\n")
    # The header is the first line that names the columns, and so shows the separator. Above it is a title.
    for (number, line), separator in product(enumerate(lines, 1), SEPARATORS):
        header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        if columns := _columns(header):
            reader = csv.reader(lines[number:], delimiter=separator, skipinitialspace=True)
            break
    else:
        raise ValueError("no line names the columns TIMESTAMP, ContextTokens and GeneratedTokens")
    for row in reader:
        line_number, fields = number + reader.line_num, [field.strip() for field in row]
        # Files that were joined repeat their header.
        if not any(fields) or fields[0].startswith(("#", "```")) or _columns(fields) == columns:
            continue
        if len(fields) <= max(columns) or any(fields[len(header) :]):
            raise ValueError(f"line {line_number} has {len(fields)} fields, and the header {len(header)}")
        yield line_number, [fields[column] for column in columns]


def _columns(header: list[str]) -> list[int] | None:
    """The index of each of `COLUMNS`, or None if one is missing."""
    names = [re.sub("[^a-z]", "", name.lower()) for name in header]
    found = [next((names.index(name) for name in known if name in names), -1) for known in COLUMNS]
    return None if -1 in found else found


def _count(line: int, text: str) -> int:
    """Parses a number of tokens. A logged request may have 0, but the least that can be sent is 1."""
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", text) and float(text).is_integer():
        return max(1, int(float(text)))
    whole = re.fullmatch(r"\+?(\d+)(?:[.,]0+)?", text)
    grouped = re.fullmatch(r"\+?[1-9]\d{0,2}([,.'\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0+)?", text)
    if whole and grouped:
        raise ValueError(f"line {line}: {text!r} could be read two ways; write it in digits alone")
    if not (whole or grouped) or len(text) > MAX_COUNT_CHARACTERS:
        raise ValueError(f"line {line}: {text!r} is not a number of tokens")
    digits = whole[1] if whole else re.sub(r"\D", "", re.sub(r"[.,]0{1,2}$", "", text))
    return max(1, int(digits))


def _times(column: dict[int, str]) -> dict[int, float]:
    """Each line's time, in seconds since any one moment."""
    if all(re.fullmatch(r"\d{1,20}([.,]\d*)?([eE][+-]?\d\d?)?", text) for text in column.values()):
        return {line: float(text.replace(",", ".")) for line, text in column.items()}
    dates, clocks = zip(*(_split_timestamp(line, text) for line, text in column.items()), strict=True)
    # One form must fit every date, or 31/03 and 01/04 would be read in different orders.
    # Only the time between requests matters, so day-first and month-first often come to the same.
    readings = set()
    for form in DATE_FORMS:
        with suppress(ValueError):
            days = {date: datetime.strptime(date, form).replace(tzinfo=timezone.utc) for date in set(dates)}
            readings.add(tuple((days[date] - days[dates[0]]).total_seconds() for date in dates))
    if len(readings) != 1:
        problem = "could be day-first or month-first" if readings else "are not all in one known form"
        raise ValueError(f"its dates, such as {column[min(column)]!r}, {problem}; write them as 2023-11-16")
    return {line: day + clock for line, day, clock in zip(column, readings.pop(), clocks, strict=True)}


def _split_timestamp(line: int, text: str) -> tuple[str, float]:
    """Splits a timestamp into the words of its date, and the seconds since that midnight in UTC."""
    if not (match := TIMESTAMP.fullmatch(" ".join(text.split()))):
        raise ValueError(
            f"line {line}: {text!r} is not a time; write all as 2023-11-16 18:15:46.68, or all as seconds"
        )
    # The clock is not left to strptime, which refuses nanoseconds, 24:00:00 and 13:00:00 PM.
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + (12 if match["half"].upper() == "PM" else 0)
    seconds = 3600 * hour + 60 * int(match["minute"]) + float(match["second"].replace(",", "."))
    if zone := match["zone"]:
        offset = datetime.strptime(zone.replace(":", "").ljust(5, "0"), "%z").utcoffset()
        seconds -= offset.total_seconds() if offset else 0
    return " ".join(re.findall(r"\w+", match["date"])), seconds
