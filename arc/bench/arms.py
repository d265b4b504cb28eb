"""An arm: the flags, options and way of sending requests that one column of a benchmark has."""

import json
import os
import re
import shlex
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct, structs

from arc.config.options import BENCH_OPTIONS, CACHE_SIZES, EngineOptions, option_name
from arc.plugins.discovery import all_flags
from arc.types.errors import RequestError, UsageError
from arc.types.request import Limits, Request, Sampling
from flags import suggestion

S = TypeVar("S", bound=Struct)
Transport = Literal["in-process", "http", "http-clients"]
FILTERS = ("top_k", "top_p", "min_p")


class Client(Struct, frozen=True, kw_only=True):
    """How requests are sent. Each field is the option of the same name, and None is unset."""

    transport: Transport | None = None
    url: str | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None


class Arm(Struct, frozen=True, kw_only=True):
    name: str = "default"
    declared: str = ""
    options: EngineOptions = EngineOptions()
    client: Client = Client()
    flags: dict[str, str] = {}
    cells: tuple[str, ...] = ()  # as `--cell` spells them; if there are any, the arm runs only these

    @property
    def transport(self) -> Transport:
        return self.client.transport or ("http" if self.client.url else "in-process")

    @property
    def sampling(self) -> Sampling:
        filters = {name: value for name in FILTERS if (value := getattr(self.client, name)) is not None}
        temperature = self.client.temperature
        if temperature is None:
            temperature = 1.0 if filters else 0.0
        # Greedy decoding ignores the filters, and must not pass for another path by naming one.
        return Sampling(temperature=temperature, **filters) if temperature else Sampling()

    @property
    def environ(self) -> dict[str, str]:
        """The environment of its engine. The arm's flags beat ours, which beats the config file."""
        from_file = {name: text for name, text in self.options.file_flags.items() if not os.getenv(name)}
        return {**os.environ, **from_file, **self.flags}

    def declares_the_same_as(self, other: "Arm") -> bool:
        return (self.options, self.client, self.flags) == (other.options, other.client, other.flags)

    def check(self) -> None:
        """Refuses settings that contradict each other."""
        try:
            probe = Request(id="", prompt=[0], max_tokens=1, sampling=self.sampling)
            Limits(vocab_size=1, max_seq_len=2, eos_token_ids=()).check(probe)
        except RequestError as error:
            raise UsageError(f"arm {self.name}: {error}") from None
        for field in BENCH_OPTIONS:
            if getattr(self.options, field) is not None and self.transport != "in-process":
                raise UsageError(
                    f"arm {self.name}: {option_name(field)} runs only in-process; no server has it"
                )
        if self.client.url is None:
            return
        if not re.match(r"https?://[^/]", self.client.url) or urlsplit(self.client.url).username:
            raise UsageError("--url takes an address like http://127.0.0.1:1234; a key goes in --api-key")
        if self.transport == "in-process":
            raise UsageError("--url needs --transport http or http-clients")
        if self.flags or structs.replace(self.options, file_flags={}) != EngineOptions():
            raise UsageError(
                f"arm {self.name}: the server at --url is running already, so flags and engine options "
                "cannot reach it; start a server for each arm, or leave out --url"
            )


def parse_arm(text: str, base: Arm) -> Arm:
    """Reads 'NAME: FLAG=VALUE --option value'. What it leaves unsaid comes from `base`."""
    match = re.fullmatch(r"\s*(\w[\w.+/ -]*?)\s*(?::(.*))?", text, re.DOTALL)
    if not match or (match[2] is None and " " in match[1]):
        raise UsageError(f"an arm is spelled 'NAME: FLAG=VALUE --option value', not {text!r}")
    name, declared = match[1], (match[2] or "").strip()
    try:
        flags, values, cells = _read_words(shlex.split(declared))
        if values.keys() & set(CACHE_SIZES):
            values = dict.fromkeys(CACHE_SIZES) | values
        options, client = _updated(base.options, values), _updated(base.client, values)
    except ValueError as error:  # msgspec's errors are among them
        raise UsageError(f"arm {name}: {error}") from None
    return Arm(name=name, declared=declared, options=options, client=client, flags=flags, cells=cells)


def _updated(struct: S, values: dict[str, Any]) -> S:
    """A copy with those of `values` that are its fields, converted from text."""
    fields = {field: values.get(field, value) for field, value in structs.asdict(struct).items()}
    return msgspec.convert(fields, type(struct), strict=False)


def _read_words(words: list[str]) -> tuple[dict[str, str], dict[str, Any], tuple[str, ...]]:
    """Sorts an arm's words into flags, option values by field, and cells."""
    known_flags = {flag.name: flag for flag in all_flags()}
    fields = {
        option_name(field.name): field
        for field in (*structs.fields(EngineOptions), *structs.fields(Client))
        if field.name != "file_flags"
    }
    fields["-m"] = fields["--model-id"]
    flags: dict[str, str] = {}
    values: dict[str, Any] = {}
    cells: list[str] = []
    while words:
        key, equals, value = words.pop(0).partition("=")
        if key in known_flags and equals:
            known_flags[key].parse(value)
            flags[key] = value
        elif key in fields and fields[key].type is bool:
            values[fields[key].name] = value if equals else True
        elif key in fields or key == "--cell":
            if not equals and not words:
                raise ValueError(f"{key} needs a value")
            value = value if equals else words.pop(0)
            if key == "--cell":
                cells.append(value)
            elif key == "--lora":
                values["lora"] = (*values.get("lora", ()), value)
            else:
                is_object = isinstance(getattr(EngineOptions(), fields[key].name, None), dict)
                values[fields[key].name] = json.loads(value) if is_object else value
        else:
            hint = suggestion(key, [*(f"{name}=" for name in known_flags), *fields, "--cell"])
            raise ValueError(f"{key} is neither a FLAG=VALUE nor an option that an arm can carry{hint}")
    return flags, values, tuple(cells)


def _as_text(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict) else str(value)


def as_arguments(options: EngineOptions) -> list[str]:
    """The command line that gives `arc serve` these options."""
    unset = EngineOptions()
    return [
        option_name(field) if value is True else f"{option_name(field)}={_as_text(each)}"
        for field, value in structs.asdict(options).items()
        if field != "file_flags" and value != getattr(unset, field)
        for each in (value if isinstance(value, tuple) else [value])
    ]
