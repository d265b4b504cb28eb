"""What the bodies of all protocols share: their limits, and how their fields are checked."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta, Struct

from arc.frontend.frontend import SAMPLING_DEFAULTS
from arc.frontend.request import Settings
from arc.server.body import load_json, normalise
from arc.types.errors import RequestError
from flags import suggestion

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_TOOLS = 512
MAX_MESSAGES = 16384

Count = Annotated[int, Meta(ge=0)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Meta(max_length=MAX_STOPS)]
ToolName = Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]
Tools = Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)]

T = TypeVar("T")
B = TypeVar("B", bound="Body")


class Body(Struct, kw_only=True, forbid_unknown_fields=True):
    # Labels and hints, which no answer depends on.
    harmless: ClassVar[frozenset[str]] = frozenset(
        {"user", "metadata", "service_tier", "safety_identifier", "cache_prompt", "cache_control"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    )
    # For each feature that Arc lacks, the values that do not ask for it.
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    instead: ClassVar[Mapping[str, str]] = {}  # what a refusal of each field advises
    verbatim: ClassVar[frozenset[str]] = frozenset({"chat_template_kwargs"})  # keys whose values are data

    model: str | None = None


class SamplingBody(Body, kw_only=True):
    """What every request for a generation takes, whether or not its vendor's API has it."""

    temperature: float | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    stream: bool = False
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""

    def settings(self, **others: Any) -> Settings:
        return Settings(
            sampling={name: getattr(self, name) for name in SAMPLING_DEFAULTS},
            logit_bias=self.logit_bias,
            seed=self.seed,
            cache_salt=self.cache_salt,
            **others,
        )


def parse(kind: type[B], body: bytes | dict[str, Any]) -> B:
    """Checks a body. Anywhere in it, null means absent, and 2.0 means 2."""
    fields = load_json(body) if isinstance(body, bytes) else body
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    known = {}
    for name, value in fields.items():
        if value is None:
            continue
        if name in kind.__struct_fields__:
            known[name] = value
        elif name not in kind.harmless and value not in kind.neutral.get(name, ()):
            raise _unsupported(kind, name[:100])
    try:
        return msgspec.convert(normalise(known, kind.verbatim), kind, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        raise RequestError(str(error).replace("`$.", "`"), named and named[1]) from error


def convert(value: Any, kind: type[T], where: str) -> T:
    """Checks the part of a body that lies at `where`, such as `tools[2]`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message = str(error).replace("`$", f"`{where}") if "`$" in str(error) else f"{where}: {error}"
        raise refusal(where, message) from error


def refusal(where: str, message: str) -> RequestError:
    """An error whose `param` is the field in which the path `where` starts."""
    return RequestError(message, re.split(r"\W", where)[0])


def _unsupported(kind: type[Body], name: str) -> RequestError:
    other = f" other than {json.dumps(kind.neutral[name][0])}" if name in kind.neutral else ""
    if name in kind.instead:
        advice = f"; {kind.instead[name]}"
    else:
        advice = suggestion(name, kind.__struct_fields__, cutoff=0.7) or "; leave it out"
    return RequestError(f"unsupported parameter: {name}{other}{advice}", name)
