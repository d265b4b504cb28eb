"""Soaks an Arc on this machine with good requests, malformed ones, disconnects and bursts.

Passes, with status 0, if there was no 5xx, every well-formed request was answered in full or refused with
429, the bursts did overflow the queue, no page is left in use, and memory stayed flat.
"""

import asyncio
import json
import random
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
import click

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
    """Of a process and its children."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return int(fields["VmRSS"].split()[0]) / 1024 + sum(resident_mb(int(child)) for child in children)


async def settled_status(session: aiohttp.ClientSession) -> dict[str, Any]:
    for _ in range(1200):
        await asyncio.sleep(0.05)
        async with session.get("/v1/arc/status") as response:
            if (status := await response.json())["idle"]:
                break
    return status


async def soak(url: str, pid: int, requests: int, queue: int, seed: int) -> dict[str, Any]:
    rng, outcomes, memory = random.Random(seed), Counter[str](), []
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:

        async def phase(count: int, at_once: int) -> None:
            rngs = iter([random.Random(rng.random()) for _ in range(min(count, requests - outcomes.total()))])

            async def client() -> None:
                for own in rngs:
                    outcomes.update([await one_request(session, own)])

            await asyncio.gather(*(client() for _ in range(at_once)))

        while outcomes.total() < requests:
            await phase(5 * queue, at_once=4)
            await phase(10 * queue, at_once=10 * queue)
            status = await settled_status(session)
            memory.append(round(resident_mb(pid), 1))
    return {
        "outcomes": dict(outcomes),
        "idle": status["idle"],
        "pages_used": status["cache"]["pages_used"],
        "cancellations": status["counters"]["cancellations"],
        "resident_mb": memory,
    }


@click.command(help=__doc__)
@click.option("--url", required=True, help="The server, such as http://127.0.0.1:1234.")
@click.option("--pid", type=int, required=True, help="The server's process, whose memory is watched.")
@click.option(
    "--queue", type=click.IntRange(1), required=True, help="Its --max-queue. A burst is ten times this."
)
@click.option("--requests", type=click.IntRange(1), default=2000, show_default=True)
@click.option("--max-growth-mb", default=32.0, show_default=True, help="Allowed over the run's second half.")
@click.option("--seed", default=0, show_default=True)
def main(url: str, pid: int, queue: int, requests: int, max_growth_mb: float, seed: int) -> None:
    report = asyncio.run(soak(url, pid, requests, queue, seed))
    memory, seen = report["resident_mb"], set(report["outcomes"])
    # The first half is for warming up: allocators and the cache's pages fill as they are first used.
    growth = memory[-1] - max(memory[: (len(memory) + 1) // 2])
    failures = [f"outcome: {outcome}" for outcome in sorted(seen - ACCEPTABLE)]
    failures += [f"never provoked: {outcome}" for outcome in sorted(ACCEPTABLE - seen)]
    failures += ["pages are still in use"] if report["pages_used"] or not report["idle"] else []
    failures += ["too few rounds to judge memory"] if len(memory) < 2 else []
    failures += [f"memory grew by {growth:.0f} MB"] if growth > max_growth_mb else []
    click.echo(json.dumps(report | {"growth_mb": round(growth, 1), "failures": failures}))
    raise SystemExit(1 if failures else 0)


if __name__ == "__main__":
    main()
