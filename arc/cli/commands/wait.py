"""`arc wait`."""

import http.client
import time
from pathlib import Path

import click

from arc.cli.config_file import config_option
from arc.server.settings import ServerSettings
from arc.types.errors import ArcError

POLL_SECONDS = 0.1
PROBE_SECONDS = 1.0
SECONDS = click.FloatRange(min=0)


@click.command()
@click.option(
    "--host", default=ServerSettings.host, show_default=True, metavar="ADDRESS", help="The server's address."
)
@click.option(
    "-p",
    "--port",
    type=click.IntRange(1, 65535),
    default=ServerSettings.port,
    show_default=True,
    metavar="PORT",
    help="The server's port.",
)
@click.option(
    "--pid",
    type=click.IntRange(min=1),
    metavar="PID",
    help="The server's process, such as $!. Fail as soon as it is gone.",
)
@click.option(
    "--timeout",
    type=SECONDS,
    metavar="SECONDS",
    help="Give up after this long. Default: never, while the server lives.",
)
@click.option(
    "--connect-timeout",
    type=SECONDS,
    default=15.0,
    show_default=True,
    metavar="SECONDS",
    help="Without --pid: give up if nothing has listened on the port for this long.",
)
@config_option
def command(host: str, port: int, pid: int | None, timeout: float | None, connect_timeout: float) -> None:
    """Wait until a server is ready. Exit with status 1 at once if it dies.

    \b
    arc serve &
    arc wait --pid $!

    A server takes its port before it loads anything, so a port that closes again means that it has died.
    """
    where = f"{host} port {port}"
    started = time.monotonic()
    has_listened = False
    while True:
        if pid is not None and not _alive(pid):
            raise ArcError(f"the server (process {pid}) has exited; its log says why")
        try:
            if _healthy(host, port):
                return
            has_listened = True
        except OSError as error:
            if pid is None and has_listened:
                raise ArcError(f"the server on {where} has exited; its log says why") from None
            if pid is None and time.monotonic() - started >= connect_timeout:
                raise ArcError(f"nothing listens on {where}: {error.strerror or error}") from None
        if timeout is not None and time.monotonic() - started >= timeout:
            raise ArcError(f"the server on {where} is not ready after {timeout:g} s")
        time.sleep(POLL_SECONDS)


def _healthy(host: str, port: int) -> bool:
    """Whether /health answers 200. Raises OSError if nothing takes the connection."""
    connection = http.client.HTTPConnection(host, port, timeout=PROBE_SECONDS)
    connection.connect()
    try:
        connection.request("GET", "/health")
        status = connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()
    if 400 <= status < 500:
        raise ArcError(f"what listens on {host} port {port} is not Arc: /health answers {status}")
    return status == 200


def _alive(pid: int) -> bool:
    # A dead child stays a zombie until its shell collects it, and signal 0 would still find it.
    try:
        stat = Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False
    state = stat.rpartition(")")[2].split()[0]
    return state not in "ZX"
