"""`arc wait`."""

import http.client
import time

import click

from arc.cli.config_file import config_option
from arc.server.settings import ServerSettings
from arc.system.processes import listeners, start_time
from arc.types.errors import ArcError, UsageError

POLL_SECONDS = 0.1
PROBE_SECONDS = 1.0
PIPELINE_SECONDS = 1.0  # after `arc serve | tee log &`, $! is tee, which starts a moment after the server
BIND_SECONDS = 5.0  # long enough for a new server to find its port taken, and exit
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
    help="The server's process, such as $!. Fail as soon as it is gone, or if an older one has the port.",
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
    bound_by = started + (BIND_SECONDS if timeout is None else min(BIND_SECONDS, timeout))
    while True:
        if pid is not None and start_time(pid) is None:
            raise ArcError(f"the server (process {pid}) has exited; its log says why")
        try:
            if _healthy(host, port) and (pid is None or _is_served_by(pid, port, bound_by)):
                return
            has_listened = True
        except OSError as error:
            if pid is None and has_listened:
                raise ArcError(f"the server on {where} has exited; its log says why") from None
            if pid is None and time.monotonic() - started >= connect_timeout:
                raise ArcError(f"nothing listens on {where}: {error.strerror or error}") from None
        except (UnicodeError, http.client.InvalidURL):
            raise UsageError(f"--host takes a name or an address, not {host!r}") from None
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


def _is_served_by(pid: int, port: int, bound_by: float) -> bool:
    """Whether the server on the port is `pid`, or one that it started. Raises if it is an older one."""
    if (began := start_time(pid)) is None:
        return False
    starts = {each: start for each in listeners(port) if (start := start_time(each)) is not None}
    if pid in starts or any(start >= began > 0 for start in starts.values()):  # a sandbox may show 0 for all
        return True
    if starts and max(starts.values()) < began - PIPELINE_SECONDS:
        raise ArcError(
            f"port {port} is held by an older server (process {min(starts)}), not by process {pid}"
        )
    # It cannot be told, as under sudo or docker. But a server that has lost its port does not live long.
    return time.monotonic() >= bound_by
