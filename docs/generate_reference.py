"""Writes cli.md, flags.md and vllm.md from the code. Run it after changing a command, an option or a flag."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import click

from arc.cli import COMMANDS, load_command, main
from arc.cli.aliases import ALIASES, Meaning, Means, Refused, Unneeded
from arc.cli.options import engine_options
from arc.plugins.discovery import plugins
from flags import CORE_FLAGS, show

NOTICE = "<!-- Written by docs/generate_reference.py; edit the code, not this page. -->"
FLAGS_INTRODUCTION = """\
A flag changes behaviour without changing the interface. Set it in the environment, or under `[flags]` in a
[config file](configuration.md); the environment wins. `arc flags` shows each flag's default, requested and
effective value with its source, and so does every command that starts an engine.

Booleans are read by value, ignoring case and surrounding spaces: `1`, `true`, `on`, `yes`, or `0`, `false`,
`off`, `no`. Empty means unset, and anything else stops start-up. An unknown `ARC_*` variable gets a warning.

Each flag names the counter in `GET /v1/arc/status` that shows it engaged."""

VLLM_INTRODUCTION = """\
Put `arc` in the place of `vllm`. Every command with an engine takes the spellings below, with `-` or `_`.

```sh
arc serve Qwen/Qwen3-8B --port 8000 --max-model-len 32k --enable-auto-tool-choice --tool-call-parser hermes
```

`--host`, `--port`, `--api-key`, `--served-model-name`, `--allowed-origins`, `--revision`, `--tokenizer`,
`--chat-template`, `--default-chat-template-kwargs`, `--hf-overrides` and `--seed` are the same. These differ:

- Arc listens on 127.0.0.1 port 1234, and allows no browser's origin, unless told otherwise.
- On a GPU the KV cache is [compressed](kv-cache.md) unless you pass `--kv-cache-dtype auto`.
- `--config` takes [TOML](configuration.md#the-config-file), whose keys are Arc's own options.
- No `VLLM_*` variable is read. The key's is `ARC_API_KEY`.

[The HTTP API](api.md) has vLLM's request fields and metrics, and `arc bench --url`
[measures either server](benchmarking.md#other-servers)."""
VLLM_SECTIONS = {
    Means: ("Other spellings", "", "Arc"),
    Unneeded: ("Not needed", "These are accepted, and start-up says why they do nothing.", "Why"),
    Refused: ("Refused", "Start-up names all of these at once, and ends with status 2.", "Instead"),
}

ENGINE_PARAMS = click.command()(engine_options(lambda options: None)).params


def _prose(text: str | None) -> str:
    """Click's help text as Markdown, where a paragraph marked as preformatted is a code block."""
    paragraphs = inspect.cleandoc(text or "").split("\n\n")
    return "\n\n".join(f"```{p[1:]}\n```" if p.startswith("\b") else p for p in paragraphs)


def _table(params: list[click.Parameter], ctx: click.Context) -> str:
    records = filter(None, (param.get_help_record(ctx) for param in params))
    rows = [[f"`{name}`", " ".join(meaning.split())] for name, meaning in records]
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows]
    return "\n".join(["| Option | Meaning |", "|---|---|", *lines]) if lines else ""


def _sections(command: click.Command, path: str) -> Iterator[str]:
    ctx = click.Context(command, info_name=path)
    shared = {param.name for param in ENGINE_PARAMS}
    has_engine = shared <= {param.name for param in command.params}
    yield f"## {path}"
    yield f"`{' '.join([path, *command.collect_usage_pieces(ctx)])}`"
    yield _prose(command.help)
    yield _table([p for p in command.params if not (has_engine and p.name in shared)], ctx)
    if has_engine:
        yield "It also takes the [engine options](#engine-options)."
    if isinstance(command, click.Group):
        for name, subcommand in sorted(command.commands.items()):
            yield from _sections(subcommand, f"{path} {name}")


def cli_page() -> Iterator[str]:
    yield from ("# Command line", NOTICE, _prose(main.help))
    rows = [f"| [`arc {name}`](#arc-{name}) | {summary} |" for name, summary in COMMANDS.items()]
    yield "\n".join(["| Command | Purpose |", "|---|---|", *rows])
    yield from ("## Engine options", _table(ENGINE_PARAMS, click.Context(main)))
    for name in COMMANDS:
        yield from _sections(load_command(name), f"arc {name}")


def flags_page() -> Iterator[str]:
    yield from ("# Flags", NOTICE, FLAGS_INTRODUCTION)
    built_in = [plugin for plugin in plugins() if plugin.entry_point.value.startswith("arc_plugins.")]
    for flag in (*CORE_FLAGS, *(flag for plugin in built_in for flag in plugin.flags)):
        yield f"## {flag.name}"
        yield f"{flag.help} Default: **{show(flag.default)}**. Counter: `{flag.counter}`."
        yield flag.explanation
        yield flag.flip.describe(flag.name, bool(flag.default)) if flag.flip else ""


def _meaning(meaning: Meaning) -> str:
    if isinstance(meaning, Means):
        words = meaning.words.replace("={}", "").removeprefix("--set-flag=")
        words = words.replace("=", " ") if words.startswith("--") else words
        return f"`{words}`; {meaning.note}" if meaning.note else f"`{words}`"
    return re.sub(
        r"--[\w-]+", r"`\g<0>`", meaning.reason if isinstance(meaning, Unneeded) else meaning.instead
    )


def vllm_page() -> Iterator[str]:
    yield from ("# Coming from vLLM", NOTICE, VLLM_INTRODUCTION)
    cases: list[tuple[str, Meaning]] = []
    for alias in ALIASES:
        names = ", ".join(f"`{name}`" for name in alias.names.split())
        for values, meaning in alias.by_value.items():
            cases.append((f"{names} as " + " or ".join(f"`{value}`" for value in values.split()), meaning))
        cases.append((f"{names} otherwise" if alias.by_value else names, alias.meaning))
    for kind, (title, introduction, column) in VLLM_SECTIONS.items():
        rows = [f"| {names} | {_meaning(meaning)} |" for names, meaning in cases if isinstance(meaning, kind)]
        yield from (f"## {title}", introduction, "\n".join([f"| vLLM | {column} |", "|---|---|", *rows]))


def pages() -> dict[Path, str]:
    parts = {"cli.md": cli_page(), "flags.md": flags_page(), "vllm.md": vllm_page()}
    return {Path(__file__).with_name(name): "\n\n".join(filter(None, p)) + "\n" for name, p in parts.items()}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
