"""`arc serve` on several ranks: under torchrun, and when one is lost."""

import os
import signal
from pathlib import Path

import openai
import pytest

from arc.testing.harness import engine_for, prompts_of, requests_for
from tests.server.harness import PATIENCE, Server, eventually, model_folder
from tests.server.test_faults import assert_ends, gone


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def listening_addresses(pid):
    sockets = {os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir() if link.exists()}
    rows = [
        line.split()
        for name in ("tcp", "tcp6")
        for line in Path("/proc/net", name).read_text().splitlines()[1:]
    ]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


@pytest.mark.parametrize(
    ("number", "busy"), [(signal.SIGKILL, True), (signal.SIGKILL, False), (signal.SIGSTOP, True)]
)
def test_losing_a_worker_fails_the_requests_and_ends_every_process(tmp_path, number, busy):
    with Server(model_folder(tmp_path), "--dummy-weights", "--tp", 2, logs=tmp_path).ready() as server:
        (worker,) = children(engine := server.engine_pid)
        assert listening_addresses(engine) == listening_addresses(worker) == {"0100007F"}
        if busy:
            next(stream := server.complete(max_tokens=30000, stream=True, extra={"ignore_eos": True}))
        os.kill(worker, number)
        if busy:
            with pytest.raises(openai.APIError, match=r"another rank has died|process ended"):
                list(stream)
        assert_ends(server, engine, 1)
        eventually(lambda: gone(worker))
        assert "another rank has died" in server.log and "Traceback" not in server.log


def test_under_torchrun_it_joins_the_ranks_and_they_stop_with_it(tiny_qwen3, tmp_path):
    (request,) = requests_for(prompts_of([40]), 8)
    (expected,) = engine_for(tiny_qwen3).generate([request])
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d")
    torchrun += ("--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1")
    with Server(tiny_qwen3, logs=tmp_path, launcher=torchrun, env={"GLOO_SOCKET_IFNAME": "lo"}) as server:
        try:
            extra = {"return_token_ids": True, "ignore_eos": True}
            answer = server.ready().complete(request.prompt, extra, max_tokens=8, temperature=0)
            assert answer.choices[0].token_ids == expected.tokens and server.status()["tp"] == 2
            (first,) = filter(children, children(server.process.pid))
            os.kill(first, signal.SIGTERM)
            assert server.process.wait(PATIENCE) == 0, server.log
        finally:
            server.process.terminate()  # torchrun ends its ranks only if it is not killed
            server.process.wait(PATIENCE)
