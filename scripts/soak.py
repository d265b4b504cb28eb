"""Soaks an Arc on this machine with good, malformed and heavy requests, disconnects and bursts.

Passes, with status 0, if a steady stream beside them never failed, there was no 5xx, every well-formed
request was answered in full or refused with 429, the bursts did overflow the queue, no page is left in use,
and memory stayed flat and under its cap.
"""

import asyncio
import json
import random
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import click
import soak_heavy
from yarl import URL

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "additionalProperties": False}
EXTRAS: list[dict[str, Any]] = [
    {},
    {"n": 2, "seed": 1},
    {"stop": ["e", "\n"]},
    {"temperature": 0},
    {"top_p": 0.8, "frequency_penalty": 0.5},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "flag", "schema": SCHEMA}}},
]
MALFORMED = [
    b"",
    b"\xff\xfe",
    b'{"prompt": "cut',
    b"[" * 5000,
    b'{"prompt": [99999999]}',
    b'{"prompt": "x", "n": 0}',
    b'{"prompt": "x", "top_p": NaN}',
    b'{"prompt": "x", "no_such_option": 1}',
    b'{"prompt": "x", "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}}',
]
ACCEPTABLE = {"answered", "overloaded", "malformed and refused", "disconnected"}


def well_formed(rng: random.Random) -> tuple[str, dict[str, Any]]:
    text = " ".join(rng.choices(["sun", "rain", "wind", "雪", "fog"], k=rng.randint(1, 12)))
    body = {"max_tokens": rng.randint(1, 12), "stream": rng.random() < 0.5, **rng.choice(EXTRAS)}
    if rng.random() < 0.5:
        return TEXT, body | {"prompt": text} | rng.choice([{}, {"echo": True, "logprobs": 1}])
    return CHAT, body | {"messages": [{"role": "user", "content": text}]}


def is_complete(body: dict[str, Any], answer: str) -> bool:
    events = [line[6:] for line in answer.split("\n") if line.startswith("data: ")]
    if body["stream"] and events[-1:] != ["[DONE]"]:
        return False
    chunks = [json.loads(event) for event in (events[:-1] if body["stream"] else [answer])]
    ended = [c["index"] for chunk in chunks for c in chunk.get("choices", ()) if c["finish_reason"]]
    return sorted(ended) == list(range(body.get("n", 1)))


async def one_request(session: aiohttp.ClientSession, rng: random.Random) -> str:
    """Returns the outcome."""
    kind = rng.choices(["good", "malformed", "leaving"], [7, 1.5, 1.5])[0]
    path, body = well_formed(rng)
    patience = 600.0
    if kind == "leaving":
        path, patience = TEXT, rng.uniform(0.001, 0.3)
        body = {"prompt": "fog", "max_tokens": 10000, "ignore_eos": True, "stream": body["stream"]}
    path, data = (TEXT, rng.choice(MALFORMED)) if kind == "malformed" else (path, json.dumps(body).encode())
    try:
        async with session.post(path, data=data, timeout=aiohttp.ClientTimeout(patience)) as response:
            answer = await response.text()
    except asyncio.TimeoutError:
        return "disconnected" if kind == "leaving" else "timed out"
    except aiohttp.ClientError as error:
        return type(error).__name__
    if response.status == 429 and "Retry-After" in response.headers:
        return "overloaded"
    if kind == "malformed":
        return "malformed and refused" if response.status == 400 else f"malformed, status {response.status}"
    if response.status != 200:
        return f"status {response.status}"
    return "answered" if is_complete(body, answer) else "incomplete"


def resident_mb(pid: int) -> float:
    """Of a process and its children, which may end at any moment."""
    with suppress(OSError, KeyError):
        fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        children = [int(child) for each in lists for child in each.read_text().split()]
        return int(fields["VmRSS"].split()[0]) / 1024 + sum(map(resident_mb, children))
    return 0.0


class Bystander:
    """Keeps one stream open at all times, and watches the server's memory."""

    def __init__(self, session: aiohttp.ClientSession, pid: int) -> None:
        self.outcomes = Counter[str]()
        self.longest_pause = 0.0  # between two chunks
        self.peak_mb = 0.0
        self.queue_is_full = False  # on purpose, so that a new stream may get a 429
        self.stopping = False
        self._session, self._pid = session, pid

    async def stream(self) -> None:
        body = {"prompt": "sun", "max_tokens": 100, "ignore_eos": True, "stream": True}
        while not self.stopping:
            excused, answer, last = self.queue_is_full, b"", None
            try:
                async with self._session.post(TEXT, json=body) as response:
                    async for chunk in response.content.iter_any():
                        now = time.monotonic()
                        self.longest_pause = max(self.longest_pause, now - (last or now))
                        answer, last = answer + chunk, now
            except aiohttp.ClientError as error:
                self.outcomes[type(error).__name__] += 1
                return
            if response.status == 429 and (excused or self.queue_is_full):
                await asyncio.sleep(0.02)
            else:
                whole = is_complete(body, answer.decode())
                self.outcomes["answered" if whole else f"incomplete, status {response.status}"] += 1

    async def watch_memory(self) -> None:
        while not self.stopping:
            self.peak_mb = max(self.peak_mb, resident_mb(self._pid))
            await asyncio.sleep(0.1)


async def settled_status(session: aiohttp.ClientSession) -> dict[str, Any]:
    for _ in range(1200):
        await asyncio.sleep(0.05)
        async with session.get("/v1/arc/status") as response:
            if (status := await response.json())["idle"]:
                break
    return status


async def fill_cache(target: soak_heavy.Target, tokens: int) -> None:
    """Writes to every page. A CPU's cache becomes resident as it is written, which would look like a leak."""
    length = min(target.context - 1, 1024)
    for first in range(-(-tokens // length)):
        await target.post({"prompt": [5 + first % 200, 5 + first // 200] * (length // 2), "max_tokens": 1})


async def soak(url: str, pid: int, queue: int, requests: int, minutes: float, scale: float, seed: int) -> Any:
    rng, outcomes, heavy, memory = random.Random(seed), Counter[str](), Counter[str](), []
    end = time.monotonic() + 60 * minutes
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        async with session.post("/tokenize", json={"prompt": ""}) as response:
            context = (await response.json())["max_model_len"]
        status = await settled_status(session)
        target = soak_heavy.Target(session, URL(url), context, status["max_seqs"], scale)
        bystander = Bystander(session, pid)
        if status["device"] == "cpu":
            await fill_cache(target, status["cache"]["tokens"])

        async def phase(count: int, at_once: int) -> None:
            rngs = iter([random.Random(rng.random()) for _ in range(count)])

            async def client() -> None:
                for own in rngs:
                    outcomes.update([await one_request(session, own)])

            await asyncio.gather(*(client() for _ in range(at_once)))

        async def send(kind: Any) -> None:
            heavy["right" if await kind(target) else kind.__name__] += 1

        while outcomes.total() < requests or time.monotonic() < end:
            bystander.stopping = bystander.queue_is_full = False
            beside = asyncio.gather(bystander.stream(), bystander.watch_memory())
            await phase(5 * queue, at_once=3)
            for kind in soak_heavy.KINDS:
                await send(kind)
            bystander.queue_is_full = True
            await phase(10 * queue, at_once=10 * queue)
            await send(soak_heavy.many_choices)
            bystander.stopping = True
            await beside
            status = await settled_status(session)
            memory.append(round(resident_mb(pid), 1))
    return {
        "outcomes": dict(outcomes),
        "heavy": dict(heavy),
        "steady": dict(bystander.outcomes),
        "longest_pause_seconds": round(bystander.longest_pause, 2),
        "idle": status["idle"],
        "pages_used": status["cache"]["pages_used"],
        "cancellations": status["counters"]["cancellations"],
        "resident_mb": memory,
        "peak_mb": round(bystander.peak_mb, 1),
    }


@click.command(help=__doc__)
@click.option("--url", required=True, help="The server, such as http://127.0.0.1:1234.")
@click.option("--pid", type=int, required=True, help="The server's process, whose memory is watched.")
@click.option(
    "--queue", type=click.IntRange(1), required=True, help="Its --max-queue. A burst is ten times this."
)
@click.option(
    "--requests", type=click.IntRange(1), default=2000, show_default=True, help="At least this many."
)
@click.option("--minutes", default=0.0, help="For at least this long.")
@click.option("--scale", type=click.FloatRange(0, 1), default=1.0, help="Shrinks the heavy requests.")
@click.option("--max-growth-mb", default=32.0, show_default=True, help="Allowed over the run's second half.")
@click.option(
    "--max-peak-mb", default=2048.0, show_default=True, help="Allowed above the memory at the start."
)
@click.option("--seed", default=0, show_default=True)
def main(max_growth_mb: float, max_peak_mb: float, **settings: Any) -> None:
    start_mb = round(resident_mb(settings["pid"]), 1)
    report = asyncio.run(soak(**settings))
    memory, seen = report["resident_mb"], set(report["outcomes"])
    # The first half is for warming up: allocators' pools fill as they are first used.
    growth = memory[-1] - max(memory[: (len(memory) + 1) // 2])
    failures = [f"outcome: {outcome}" for outcome in sorted(seen - ACCEPTABLE)]
    failures += [f"never provoked: {outcome}" for outcome in sorted(ACCEPTABLE - seen)]
    failures += [f"answered wrongly: {kind}" for kind in report["heavy"] if kind != "right"]
    failures += ["the steady stream failed"] if set(report["steady"]) != {"answered"} else []
    failures += ["pages are still in use"] if report["pages_used"] or not report["idle"] else []
    failures += ["too few rounds to judge memory"] if len(memory) < 2 else []
    failures += [f"memory grew by {growth:.0f} MB"] if growth > max_growth_mb else []
    failures += ["memory passed its cap"] if report["peak_mb"] > start_mb + max_peak_mb else []
    click.echo(
        json.dumps(report | {"start_mb": start_mb, "growth_mb": round(growth, 1), "failures": failures})
    )
    raise SystemExit(1 if failures else 0)


if __name__ == "__main__":
    main()
