"""The key, logs, metrics and listings."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from arc.cli import main
from tests.server.harness import Server, eventually, model_folder

KEY = "sesame-7f3a"
GETS = ["/v1/models", "/v1/arc/status", "/metrics", "/openrouter/v1/models", "/nothing"]
POSTS = ["/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = model_folder(tmp_path_factory.mktemp("guarded"))
    options = ["--log-format", "json", "--served-model-name", "maker/model", "--datacenter", "DE"]
    options += ["--price-prompt", "2e-7", "--price-cached-prompt", "0", "--price-completion", "0.0000008"]
    with Server(folder, *options, logs=folder, scripted=True, env={"ARC_API_KEY": KEY}, key=KEY) as server:
        yield server.ready()


@pytest.mark.parametrize("header", [None, "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", KEY, "Bearer \xe9"])
def test_the_key_guards_everything_but_health(guarded, header):
    headers = {"Authorization": header} if header else {}
    answers = [guarded.fetch(path, None, headers) for path in GETS]
    answers += [guarded.fetch(path, {}, headers) for path in POSTS]
    assert {(answer.status, answer.json["error"]["code"]) for answer in answers} == {(401, "invalid_api_key")}
    assert guarded.fetch("/health", None, headers).status == 200


def test_json_logs_have_request_ids_and_neither_key_nor_prompt(guarded):
    with socket.create_connection(("127.0.0.1", guarded.port)) as broken:
        broken.sendall(f"GET / HTTP/1.1\r\nAuthorization: Bearer {KEY}\x01\r\n\r\n".encode())
        assert b" 400 " in broken.recv(100)
    guarded.fetch("/v1/chat/completions", {"messages": [{"role": "private words", "content": ""}]})
    answer = guarded.chat("private words", max_tokens=2, extra_headers={"X-Request-Id": "mine-1"})
    assert answer._request_id == "mine-1"
    eventually(lambda: "mine-1" in guarded.log)
    line = next(
        line for line in map(json.loads, guarded.log.splitlines()) if line.get("request_id") == "mine-1"
    )
    assert (line["id"], line["status"], line["completion_tokens"]) == (answer.id, 200, 2)
    assert KEY not in guarded.log and "private" not in guarded.log and "ARC_API_KEY" not in guarded.log
    assert KEY.encode() not in Path(f"/proc/{guarded.engine_pid}/environ").read_bytes()


def test_prompts_are_logged_on_request(launch):
    server = launch("--log-prompts").ready()
    server.complete("public words", max_tokens=1)
    eventually(lambda: "public words" in server.log)


def test_listening_beyond_loopback_without_a_key_warns(launch, tmp_path):
    # With no model in the folder, each ends before it has accepted a connection.
    (empty := tmp_path / "empty").mkdir()
    servers = [launch(*options, model=empty) for options in (["--host", "0.0.0.0"], [])]
    servers.append(launch("--host", "0.0.0.0", "--api-key", KEY, model=empty))
    assert [server.process.wait() for server in servers] == [1, 1, 1]
    assert ["without --api-key" in server.log for server in servers] == [True, False, False]


@pytest.mark.parametrize(
    "options, env",
    [
        (["--api-key", ""], {}),
        ([], {"ARC_API_KEY": ""}),
        (["--price-prompt", "0.000001"], {}),
        (["--price-prompt", "free", "--price-completion", "0"], {}),
    ],
)
def test_settings_that_cannot_be_meant_are_wrong_usage(options, env, tmp_path):
    assert (
        CliRunner().invoke(main, ["serve", "-m", str(tmp_path), "-p", "0", *options], env=env).exit_code == 2
    )


def test_openrouter_gets_its_own_listing_and_usage_in_every_stream(guarded, scripted):
    (model,) = guarded.fetch("/openrouter/v1/models").json["data"]
    assert {key: value for key, value in model.items() if key != "created" and "modalities" not in key} == {
        "schema_version": "2.4",
        "id": "maker/model",
        "name": "model",
        "hugging_face_id": "",
        "quantization": "fp32",
        "is_ready": True,
        "datacenters": [{"country_code": "DE"}],
    }
    (text_in,), (text_out,) = model["input_modalities"], model["output_modalities"]
    assert text_in["supported_inputs"] == {"max_context_length": {"value": 32768, "unit": "token"}}
    prices = {price["type"]: price["cost_usd"] for price in text_in["pricing"] + text_out["pricing"]}
    assert prices == {"prompt": "0.0000002", "cached_prompt": "0", "completion": "0.0000008"}
    assert {"tools", "structured_outputs", "reasoning"} <= set(text_out["supported_parameters"])
    assert list(guarded.chat(max_tokens=2, stream=True))[-1].usage.completion_tokens == 2
    assert scripted.fetch("/openrouter/v1/models").json["data"][0]["is_ready"] is False


def test_metrics_have_the_series_that_vllm_dashboards_read(guarded):
    def read():
        families = text_string_to_metric_families(guarded.fetch("/metrics").body.decode())
        samples = [sample for family in families for sample in family.samples if "vllm:" in sample.name]
        assert {sample.labels["model_name"] for sample in samples} == {"maker/model"}
        return {(s.name.removeprefix("vllm:"), s.labels.get("finished_reason")): s.value for s in samples}

    before = read()
    guarded.complete([[5, 6]], n=2, max_tokens=3)
    after = read()
    per_sequence = ["time_to_first_token", "request_time_per_output_token", "e2e_request_latency"]
    per_sequence += ["request_queue_time", "request_prefill_time", "request_decode_time"]
    expected = {f"{name}_seconds_count": 2 for name in per_sequence} | {
        "inter_token_latency_seconds_count": 4,
        "request_prompt_tokens_sum": 4,
        "request_generation_tokens_sum": 6,
        "generation_tokens_total": 6,
    }
    assert {name: after[name, None] - before[name, None] for name in expected} == expected
    assert after["request_success_total", "length"] - before["request_success_total", "length"] == 2
    others = ["num_requests_waiting", "num_requests_running", "kv_cache_usage_perc", "cache_config_info"]
    others += [f"{name}_total" for name in ("prompt_tokens", "num_preemptions", "prefix_cache_queries")]
    assert {(name, None) for name in [*others, "prefix_cache_hits_total"]} <= set(after)


def test_telemetry_is_logged_and_served(scripted):
    scripted.complete(max_tokens=2)
    eventually(lambda: "SCHED[agg]" in scripted.log and "MTP[agg]" in scripted.log)
    assert {"offered_per_step", "tok_per_step"} <= set(scripted.status()["telemetry"])


def test_the_http_process_imports_no_torch_and_the_protocols_no_aiohttp():
    code = "import sys, arc.api, arc.server.registry; assert 'aiohttp' not in sys.modules"
    code += "; import arc.cli.commands.serve, arc.server.run; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
