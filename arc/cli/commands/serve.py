"""`arc serve`."""

import json
import os
import re
from decimal import Decimal, InvalidOperation
from typing import Any

import click

from arc.cli.options import engine_options
from arc.config.options import EngineOptions
from arc.distributed.launch import Launch
from arc.server.settings import ServerSettings
from arc.types.errors import UsageError
from flags import API_KEY_VARIABLE

SECONDS = click.FloatRange(min=0, min_open=True)


def _setting(*names: str, **attributes: Any) -> Any:
    default = getattr(ServerSettings(), names[-1].removeprefix("--").replace("-", "_"))
    return click.option(*names, default=default, show_default=bool(default), **attributes)


def _price(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    try:
        if (price := Decimal(text)).is_finite() and 0 <= price < 1:
            return f"{price:f}"
    except InvalidOperation:
        pass
    raise click.BadParameter("give dollars per token, such as 0.0000002")


def _countries(ctx: click.Context, param: click.Parameter, codes: tuple[str, ...]) -> tuple[str, ...]:
    for code in codes:
        if not re.fullmatch("[A-Za-z]{2}", code):
            raise click.BadParameter(f"give a country's two letters, such as US or DE, not {code!r}")
    return tuple(code.upper() for code in codes)


def _origins(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    """Origins as a browser spells them. Each text is one, or as in vLLM a JSON list of them."""
    origins: list[Any] = []
    for text in texts:
        try:
            origins += json.loads(text) if text.lstrip().startswith("[") else [text]
        except ValueError:
            origins.append(text)
    for origin in origins:
        if not isinstance(origin, str) or not re.fullmatch(r"\*|[A-Za-z][\w+.-]*://[\w.:\[\]-]+/?", origin):
            raise click.BadParameter(f"give an origin such as http://localhost:3000, or *, not {origin!r}")
    return tuple(origin.rstrip("/").lower() for origin in origins)


@click.command()
@engine_options
@_setting("--host", metavar="ADDRESS", help="Where to listen. 0.0.0.0 is every interface.")
@_setting(
    "-p", "--port", type=click.IntRange(0, 65535), metavar="PORT", help="0 takes a free one, and logs it."
)
@_setting(
    "--api-key",
    envvar=API_KEY_VARIABLE,
    metavar="KEY",
    help=f"The key for all routes but /health. {API_KEY_VARIABLE} hides it from ps.",
)
@_setting(
    "--served-model-name",
    multiple=True,
    metavar="NAME",
    help="The model's name in the API; repeatable. Logs and metrics have the first. Default: --model-id.",
)
@_setting(
    "--allowed-origins",
    multiple=True,
    callback=_origins,
    metavar="ORIGIN",
    help="Let pages of this origin, or * for any, call the server from a browser; repeatable. Default: none.",
)
@_setting(
    "--max-queue",
    type=click.IntRange(min=0),
    metavar="N",
    help="Sequences that may wait beyond --max-seqs. Further requests get a 429.",
)
@_setting(
    "--request-memory-mb",
    type=click.IntRange(min=16),
    metavar="MB",
    help="Host memory for all bodies, prompts, unsent replies and idle sockets. Past it, requests get a 429.",
)
@_setting(
    "--stall-timeout",
    type=click.FloatRange(min=1),
    metavar="SECONDS",
    help="Exit with status 1 if the engine finishes no step for this long.",
)
@_setting(
    "--client-timeout",
    type=SECONDS,
    metavar="SECONDS",
    help="Drop a client that reads nothing for this long, or takes longer to send a header or a body.",
)
@_setting(
    "--drain-timeout",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="How long open requests may run on after SIGTERM or Ctrl-C.",
)
@_setting("--log-format", type=click.Choice(["text", "json"]), help="json writes one object a line.")
@_setting("--log-interval", type=SECONDS, metavar="SECONDS", help="Between SCHED[agg] and MTP[agg] lines.")
@_setting("--log-prompts", is_flag=True, help="Log the body of each request.")
@_setting(
    "--price-prompt", callback=_price, metavar="USD", help="Per prompt token, for OpenRouter's listing."
)
@_setting(
    "--price-cached-prompt", callback=_price, metavar="USD", help="Per prompt token found in the cache."
)
@_setting("--price-completion", callback=_price, metavar="USD", help="Per generated token.")
@_setting(
    "--datacenter",
    multiple=True,
    callback=_countries,
    metavar="COUNTRY",
    help="A country code for that listing; repeatable.",
)
def command(options: EngineOptions, **values: Any) -> None:
    """Serve a model behind an OpenAI-compatible API."""
    from arc.server.run import serve
    from arc.system.logs import configure_logging, guard_stderr

    guard_stderr()
    if (launch := Launch.read(os.environ)) and launch.rank:
        from arc.engine.follower import follow

        follow(launch, options)
    # Taken out, so that the engine's process does not inherit it.
    from_environment = os.environ.pop(API_KEY_VARIABLE, None)
    settings = ServerSettings(**values)
    key = from_environment if settings.api_key is None else settings.api_key
    # An unset shell variable must not leave a server open that was meant to be guarded.
    if key is not None and (not key or key != key.strip()):
        raise UsageError(f"--api-key or {API_KEY_VARIABLE} is empty, or has white space around it")
    if (settings.price_prompt or settings.price_completion or settings.price_cached_prompt) and not (
        settings.price_prompt and settings.price_completion
    ):
        raise UsageError("prices need both --price-prompt and --price-completion")
    configure_logging(json=settings.log_format == "json")
    serve(options, settings)
