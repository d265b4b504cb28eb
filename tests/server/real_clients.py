"""Runs real agents and SDKs against `arc serve` on a scripted model.

python -m tests.server.real_clients FOLDER [NAME ...]

docs/testing.md says how to install them in FOLDER.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.server.harness import CONFIG, PATIENCE, ROOT, Server, model_folder

SCRIPTS = ROOT / "scripts/clients"
# The scripted model calls the first of these that it is shown, and then repeats the result.
CALLS = {
    "weather": {"city": "Lima"},
    "exec_command": {"cmd": "cat weather.txt"},
}
CODEX_CONFIG = """\
model = "default"
model_provider = "arc"
model_context_window = 200000
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"

[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false

[model_providers.arc]
name = "Arc"
base_url = "{url}/v1"
env_key = "OPENAI_API_KEY"
"""


def commands(folder):
    """Each client's command, and what its output must have."""
    shutil.copy(SCRIPTS / "ai_sdk.mjs", folder / "js")  # beside its packages
    programs, answer = folder / "js/node_modules/.bin", "I found: 12 C in Lima"
    return {
        "codex": (
            [programs / "codex", "exec", "--skip-git-repo-check", "How is the weather?"],
            "12 C in Lima",
        ),
        "agents": ([folder / "py/bin/python", SCRIPTS / "agents_sdk.py"], answer),
        "pydantic-ai": ([folder / "py/bin/python", SCRIPTS / "pydantic_agent.py"], answer),
        "ai-sdk": (["node", folder / "js/ai_sdk.mjs"], answer),
        "overflow": ([folder / "lite/bin/python", SCRIPTS / "overflow.py"], "ContextWindowExceededError"),
    }


def environment(server, home):
    """Points every client at the server alone, with no telemetry, update check or setting of the user's."""
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=server.url))
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": server.key,
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": server.key,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        "DO_NOT_TRACK": "1",
    }


def main(folder, *names):
    with tempfile.TemporaryDirectory() as scratch:
        model, home = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
        (model_folder(model) / "config.json").write_text(
            json.dumps(CONFIG | {"max_position_embeddings": 1 << 18})
        )
        (model / "calls.json").write_text(json.dumps(CALLS))
        (home / "weather.txt").write_text("12 C in Lima")
        with Server(model, "--api-key", "key", logs=model, scripted=True, key="key") as server:
            how = {"cwd": home, "env": environment(server.ready(), home), "timeout": PATIENCE, "text": True}
            clients, failed = commands(Path(folder).absolute()), False
            for name in names or clients:
                command, expected = clients[name]
                result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, **how)
                passed = result.returncode == 0 and expected in result.stdout
                print(f"{name}:", "passed" if passed else f"FAILED\n{result.stdout}{result.stderr}")
                failed |= not passed
            if failed:
                print(server.log, file=sys.stderr)
    sys.exit(failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
