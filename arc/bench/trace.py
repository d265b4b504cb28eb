"""Reading a trace of arrival times and lengths, however a spreadsheet or an editor saved it."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from arc.bench.cells import Arrival
from arc.system.textfile import read_text
from arc.types.errors import UsageError

# Names are compared in lower case, by their letters alone. The first of each is the Azure LLM trace's.
COLUMNS = (
    ("timestamp", "time", "seconds", "arrival", "arrivaltime", "arrivedat"),
    ("contexttokens", "prompttokens", "inputtokens", "requesttokens"),
    ("generatedtokens", "outputtokens", "completiontokens", "responsetokens"),
)
SEPARATORS = ",;\t| "
DATE_FORMS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%d %b %Y", "%b %d %Y", "%d %B %Y")
DATE_AND_TIME = re.compile(
    r"(?P<date>.+?)[T ,]+(?P<hour>\d\d?):(?P<minute>\d\d):(?P<second>\d\d(?:[.,]\d+)?)"
    r" ?(?P<half>[AP]M)? ?(?:Z|UTC|(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?",
    re.IGNORECASE,
)


def read_trace(path: Path, rows: str | None = None) -> list[Arrival]:
    """The requests in order of arrival, the first at 0 s. `rows` is START:STOP in that order, from 0."""
    try:
        table = list(_table(read_text(path)))
        if not table:
            raise ValueError("there is no request under its header")
        times = _times([(line, fields[0]) for line, fields in table])
        lengths = [(_count(line, fields[1]), _count(line, fields[2])) for line, fields in table]
    except (ValueError, csv.Error) as error:
        raise UsageError(f"{path}: {error}") from None
    chosen = sorted(zip(times, lengths, strict=True), key=lambda row: row[0])[_slice(rows, len(table))]
    return [Arrival(round(time - chosen[0][0], 6), *pair) for time, pair in chosen]


def _slice(rows: str | None, count: int) -> slice:
    match = re.fullmatch(r"(\d*):(\d*)", rows or ":")
    if match and (start := int(match[1] or 0)) < (stop := int(match[2] or count)) <= count:
        return slice(start, stop)
    raise UsageError(f"--trace-rows takes START:STOP within 0:{count}, not {rows!r}")


def _table(text: str) -> Iterator[tuple[int, list[str]]]:
    """Each request's line number and three fields. Whatever stands above the header is a title."""
    lines = text.replace("\ufeff", "").split("\n")
    for title_lines, line in enumerate(lines):
        for separator in SEPARATORS:
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if columns := _columns(header):
                reader = csv.reader(lines[title_lines + 1 :], delimiter=separator, skipinitialspace=True)
                for row in reader:
                    number, fields = title_lines + 1 + reader.line_num, [field.strip() for field in row]
                    # Files that were joined repeat their header.
                    if not any(fields) or fields[0].startswith(("#", "```")) or _columns(fields) == columns:
                        continue
                    if len(fields) <= max(columns) or any(fields[len(header) :]):
                        raise ValueError(
                            f"line {number} has {len(fields)} fields, and the header {len(header)}"
                        )
                    yield number, [fields[column] for column in columns]
                return
    raise ValueError("no line names the columns TIMESTAMP, ContextTokens and GeneratedTokens")


def _columns(header: list[str]) -> list[int] | None:
    names = [re.sub("[^a-z]", "", name.lower()) for name in header]
    found = [next((names.index(name) for name in known if name in names), -1) for known in COLUMNS]
    return None if -1 in found else found


def _count(line: int, text: str) -> int:
    """A logged request may have 0 tokens; the least that can be sent is 1."""
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", text) and float(text).is_integer():
        return max(1, int(float(text)))
    whole = re.fullmatch(r"\+?(\d+)(?:[.,]0+)?", text)
    grouped = re.fullmatch(r"\+?[1-9]\d{0,2}([,.'\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0+)?", text)
    if whole and grouped:
        raise ValueError(f"line {line}: {text!r} could be read two ways; write it in digits alone")
    if not (whole or grouped):
        raise ValueError(f"line {line}: {text!r} is not a number of tokens")
    digits = whole[1] if whole else re.sub(r"\D", "", re.sub(r"[.,]0{1,2}$", "", text))
    return max(1, int(digits))


def _times(column: list[tuple[int, str]]) -> list[float]:
    if all(re.fullmatch(r"\d+([.,]\d*)?([eE][+-]?\d+)?", text) for _, text in column):
        return [float(text.replace(",", ".")) for _, text in column]
    dates, clocks = zip(*(_split_time(line, text) for line, text in column), strict=True)
    # Only the time between requests matters, so day-first and month-first often come to the same.
    readings = set()
    for form in DATE_FORMS:
        with suppress(ValueError):
            days = {date: datetime.strptime(date, form).replace(tzinfo=timezone.utc) for date in set(dates)}
            readings.add(tuple((days[date] - days[dates[0]]).total_seconds() for date in dates))
    if len(readings) != 1:
        problem = "could be day-first or month-first" if readings else "are not all in one known form"
        raise ValueError(f"its dates, such as {column[0][1]!r}, {problem}; write them as 2023-11-16")
    return [day + clock for day, clock in zip(readings.pop(), clocks, strict=True)]


def _split_time(line: int, text: str) -> tuple[str, float]:
    """The words of the date, and the seconds since its midnight in UTC."""
    if not (match := DATE_AND_TIME.fullmatch(" ".join(text.split()))):
        raise ValueError(
            f"line {line}: {text!r} is not a time; write all as 2023-11-16 18:15:46.68, or all as seconds"
        )
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + (12 if match["half"].upper() == "PM" else 0)
    offset = (60 * int(match["hours"] or 0) + int(match["minutes"] or 0)) * (
        -1 if match["sign"] == "-" else 1
    )
    minutes = 60 * hour + int(match["minute"]) - offset
    return " ".join(re.findall(r"\w+", match["date"])), 60 * minutes + float(
        match["second"].replace(",", ".")
    )
