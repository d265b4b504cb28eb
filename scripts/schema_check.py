"""Samples schema-constrained answers from a running Arc at temperature 1, and validates each.

Exits with status 1 if one that ended by itself is invalid, or if none ended by itself.
Needs the `test` extra.
"""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click
import jsonschema
import openai


def record(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


TREE = record(value={"type": "integer"}, left={"anyOf": [{"type": "null"}, {"$ref": "#"}]})
TASKS: list[tuple[str, dict[str, Any] | None]] = [
    (
        "Describe a person.",
        record(name={"type": "string"}, age={"type": "integer", "minimum": 0, "maximum": 120}),
    ),
    ("Rate this: I loved it.", record(mood={"enum": ["good", "bad"]}, sure={"type": "boolean"})),
    ("Name some fruits.", {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 4}),
    ("Give a product code.", record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"})),
    ("Give a linked list.", TREE),
    ("Where is Paris?", record(place=record(lat={"type": "number"}, lon={"type": "number"}))),
    ("When did it rain?", record(day={"type": "string", "format": "date"})),
    ("Describe a cat.", None),  # json_object
]


@click.command(help=__doc__)
@click.option("--url", required=True, help="The server, such as http://127.0.0.1:1234.")
@click.option("--answers", default=200, show_default=True)
@click.option("--max-tokens", default=96, show_default=True)
def main(url: str, answers: int, max_tokens: int) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")

    def verdict(seed: int) -> str:
        question, schema = TASKS[seed % len(TASKS)]
        response_format: Any = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        choice = client.chat.completions.create(
            model="default",
            messages=[{"role": "user", "content": f"{question} Answer in JSON."}],
            response_format=response_format if schema else {"type": "json_object"},
            temperature=1,
            seed=seed,
            max_tokens=max_tokens,
        ).choices[0]
        if choice.finish_reason == "length":
            return "length"
        try:
            answer = json.loads(choice.message.content or "")
            jsonschema.validate(
                answer, schema or {"type": "object"}, format_checker=jsonschema.FormatChecker()
            )
        except (ValueError, jsonschema.ValidationError):
            click.echo(f"seed {seed} is invalid: {choice.message.content!r}", err=True)
            return "invalid"
        return "valid"

    with ThreadPoolExecutor(16) as pool:
        counts = Counter(pool.map(verdict, range(answers)))
    click.echo(json.dumps({name: counts[name] for name in ("valid", "length", "invalid")}))
    raise SystemExit(1 if counts["invalid"] or not counts["valid"] else 0)


if __name__ == "__main__":
    main()
