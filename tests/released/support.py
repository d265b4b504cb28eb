"""Looks at Arc from outside. `record.py` stored what these functions saw of the release."""

import inspect
import json
import os
import pkgutil
import re
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import click

from arc.cli import main

HERE = Path(__file__).parent
DATA = HERE / "data"
ARC = [sys.executable, "-c", "from arc.cli import main; main(prog_name='arc')"]
# Relative to the working directory, since stored files hold the model's name.
ENGINE = "-m experts-3 --device cpu --pa-context-len 2048"
EVAL = f"eval {ENGINE} --text text.txt --window-tokens 64 --windows 1 --repeat-trials 0 --pass-key-trials 0"
BENCH = f"bench {ENGINE} --batch 2 --regime uniform --prompt-tokens 16 --max-tokens 32"
BATCH = f"run {ENGINE} --requests requests.jsonl --output results.jsonl"
PROMPT = [10, 200, 31, 77, 150, 8, 99, 120]


def stored(name):
    return json.loads((DATA / name).read_text("utf-8"))


def environment(**extra):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("ARC_")}
    paths = [extra.pop("PYTHONPATH", ""), *kept.get("PYTHONPATH", "").split(os.pathsep)]
    path = os.pathsep.join(os.path.abspath(path) for path in paths if path)
    return kept | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "PYTHONPATH": path} | extra


def arc(line, *words, cwd=DATA, status=(0,), **variables):
    """Runs the command, and returns its stdout."""
    command, env = [*ARC, *line.split(), *words], environment(**variables)
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8", timeout=600)
    assert done.returncode in status, done.stdout + done.stderr
    return done.stdout


def fields(value, path=""):
    """The path of every field in a JSON value, such as `.choices[].text`."""
    if isinstance(value, list):
        return {found for item in value for found in fields(item, f"{path}[]")}
    if isinstance(value, dict):
        return {at for key, item in value.items() for at in {f"{path}.{key}", *fields(item, f"{path}.{key}")}}
    return set()


def commands(command=main, name="arc"):
    """Each command's click parameters, by the command's full name."""
    context = click.Context(command, **command.context_settings)
    found = {name: command.get_params(context)}
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            found |= commands(command.get_command(context, child), f"{name} {child}")
    return found


def spellings(parameters):
    """Options under each of their names, and arguments under their positions."""
    arguments = [each for each in parameters if isinstance(each, click.Argument)]
    options = [each for each in parameters if isinstance(each, click.Option)]
    named = {name: option for option in options for name in option.opts + option.secondary_opts}
    return named | {f"argument {index}": argument for index, argument in enumerate(arguments)}


def signature(name):
    found = pkgutil.resolve_name(name)
    return inspect.signature(getattr(found, "fn", found))  # a Triton function keeps its own in `fn`


@contextmanager
def server():
    """Serves the stored model, and gives its port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    line = f"serve {ENGINE} -p {port} --served-model-name tiny --datacenter US"
    line += " --price-prompt 0.002 --price-cached-prompt 0.001 --price-completion 0.003"
    with subprocess.Popen([*ARC, *line.split()], cwd=DATA, env=environment(ARC_API_KEY="key")) as process:
        try:
            arc(f"wait -p {port} --pid {process.pid} --timeout 500")
            yield port
        finally:
            process.terminate()


def ask(port, route, body=None):
    """The status of a reply, and the names in it: its JSON fields, or its series and their labels."""
    data = None if body is None else json.dumps(body).encode()
    headers = {"Authorization": "Bearer key", "Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", data, headers)
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        text = reply.read().decode()
    if route == "/metrics":
        series = re.findall(r"^((?:vllm|arc):\w+)(\S*)", text, re.MULTILINE)
        labels = {f"{name}{{{label}}}" for name, rest in series for label in re.findall(r'(\w+)="', rest)}
        return reply.status, labels | {name for name, _ in series}
    if text.endswith("data: [DONE]\n\n"):
        return reply.status, fields([json.loads(chunk) for chunk in re.findall(r"^data: (\{.*)", text, re.M)])
    return reply.status, fields(json.loads(text or "null"))
