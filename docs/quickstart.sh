#!/usr/bin/env bash
# Start a server, wait for it, ask it something, benchmark it, and stop it.
# Arguments go to arc serve: docs/quickstart.sh -m Qwen/Qwen3-8B
set -euo pipefail
port=${PORT:-1234}
url=http://127.0.0.1:$port

arc serve --port "$port" "$@" 2>server.log &
server=$!
trap 'kill "$server" 2>/dev/null || true; wait' EXIT

if ! arc wait --port "$port" --pid "$server"; then
    tail server.log >&2
    exit 1
fi

curl --silent --show-error --fail "$url/v1/chat/completions" --header 'Content-Type: application/json' \
    --data '{"model": "default", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}'
echo

arc bench --url "$url" --batch "${BATCH:-1,8}" --regime uniform --max-tokens 64 --json bench.json
