"""Load, hang-ups, deaths and SIGTERM, on both engines. The last test ends the shared server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import httpx
import psutil
import pytest

from support.ray import wait_until
from support.serving import KEY, ended, wait_slowly

COMPLETIONS = "/v1/completions"
SECRET = "a prompt that no log may hold"
LONG = {"prompt": SECRET, "max_tokens": 4000, "ignore_eos": True}


def idle(server):
    return not any(map(server.metric, ("requests_waiting", "requests_running", "engine_sequences")))


def links(process):
    with suppress(psutil.NoSuchProcess):
        return process.net_connections()
    return []


def direct_links(server):
    """HAProxy's ends of its connections to the replica."""
    (replica,), fronts = server.processes("ray::ServeReplica"), server.processes("haproxy.cfg")
    ends = {link.laddr for front in fronts for link in links(front) if link.raddr}
    return {link.raddr for link in links(replica) if link.status == psutil.CONN_ESTABLISHED} & ends


def test_past_the_queue_comes_429_and_hanging_up_frees_the_engine(server):
    # Until HAProxy has heard of a new replica, Ray's proxy carries its requests.
    wait_until(lambda: server.healthy() and direct_links(server), "HAProxy to reach the replica", seconds=60)
    before = server.metric("generated_tokens_total")
    with ExitStack() as clients:
        for stream in [True, False] * 6:  # --max-running and --max-queue together
            client = clients.enter_context(closing(HTTPConnection(server.url.removeprefix("http://"))))
            client.request(
                "POST", COMPLETIONS, json.dumps(LONG | {"stream": stream}), dict(server.http.headers)
            )
        wait_until(lambda: server.metric("engine_sequences") == 12, "a full server")
        wait_until(lambda: server.metric("requests_running") == 8, "a full batch")
        assert server.metric("requests_waiting") == 4
        assert len(direct_links(server)) >= 12, "a proxy is between"
        refused = server.http.post(COMPLETIONS, json={"prompt": "a"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "2")
        assert "--max-queue" in refused.json()["error"]["message"]
        assert server.healthy()
    wait_until(lambda: idle(server), "the requests to be dropped")
    assert server.metric("generated_tokens_total") - before < 8 * 4000


def test_two_hundred_clients_are_each_answered_or_refused(server):
    body = {"prompt": "A", "max_tokens": 8, "ignore_eos": True}
    headers, limits = server.http.headers, httpx.Limits(max_connections=None, max_keepalive_connections=0)
    with httpx.Client(headers=headers, limits=limits, timeout=300) as http, ThreadPoolExecutor(200) as pool:
        replies = list(pool.map(lambda _: http.post(server.url + COMPLETIONS, json=body), range(200)))
    assert {reply.status_code for reply in replies} == {200, 429}
    for reply in replies:
        assert (
            reply.json()["usage"]["completion_tokens"] == 8
            if reply.is_success
            else reply.headers["Retry-After"]
        )
    assert idle(server)
    assert len(direct_links(server)) > 2, "connections are not kept for reuse"


def test_it_listens_on_loopback_and_logs_no_key_or_prompt(server):
    server.post(COMPLETIONS, prompt=SECRET)
    server.http.post(COMPLETIONS, json={"prompt": SECRET, "n": SECRET})
    addresses, logs = set(), set()
    for process in server.processes():
        addresses |= {link.laddr.ip for link in links(process) if link.status == psutil.CONN_LISTEN}
        with suppress(psutil.NoSuchProcess):
            logs |= {Path(file.path).parent for file in process.open_files() if file.path.endswith(".err")}
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    texts = [
        file.read_text(errors="replace") for folder in logs for file in folder.rglob("*") if file.is_file()
    ]
    assert any("Serving tiny" in text for text in texts)
    assert not any(secret in text for text in (*texts, server.log()) for secret in (KEY, SECRET))


def test_haproxy_keeps_its_files_private_and_sets_no_limit_of_its_own(server):
    front = max(server.processes("haproxy.cfg"), key=psutil.Process.create_time)
    (config,) = (Path(word) for word in front.cmdline() if word.endswith(".cfg"))
    assert config.parent.stat().st_mode & 0o777 == 0o700
    sockets = {link.laddr for link in front.net_connections("unix") if link.laddr}
    assert {Path(path).parent for path in sockets} == {config.parent}
    assert not re.search(r"^\s*(hard-stop-after|maxconn|timeout server) ", config.read_text(), re.MULTILINE)


def test_no_process_ran_a_file_of_the_working_folder(server, working_folder):
    assert server.processes("ray::ServeReplica")[0].cwd() == str(working_folder)
    assert not (working_folder / "ran").exists()


def test_a_killed_replica_or_engine_is_replaced(server, engine):
    expected = server.post(COMPLETIONS, prompt="A", temperature=0)["choices"]
    (replica,) = server.processes("ray::ServeReplica")
    (victim,) = server.processes("EngineCore") if engine == "vllm" else [replica]
    old = [replica, *replica.children(recursive=True)]
    with ThreadPoolExecutor() as pool:
        megatron = {"prompts": ["A"], "tokens_to_generate": 4000, "top_k": 1}
        caught = [pool.submit(server.http.post, COMPLETIONS, json=LONG)]
        caught.append(pool.submit(server.http.put, "/api", json=megatron))
        wait_until(lambda: server.metric("requests_running") == 2, "the requests to run")
        victim.kill()
    replies = [one.result() for one in caught]
    assert [(reply.status_code, reply.headers["Retry-After"]) for reply in replies] == [(503, "2")] * 2
    assert replies[0].json()["error"]["message"] == replies[1].json()
    # Ray alone would hold each of these until the new replica is up, and /health would then say 200.
    wait_until(lambda: ended([replica]), "the old replica to end")
    assert server.http.get("/health").status_code == 503
    assert httpx.post(server.url + COMPLETIONS, json=LONG, timeout=300).status_code == 401
    assert server.http.get("/health").status_code == 503
    wait_slowly(server.healthy, "a new replica")
    assert server.post(COMPLETIONS, prompt="A", temperature=0)["choices"] == expected
    wait_until(lambda: ended(old), "the old replica's processes to end", seconds=60)


def test_sigterm_lets_a_running_request_finish_and_leaves_no_process(server):
    started, earlier = server.processes(), server.log()
    body = LONG | {"max_tokens": 400, "stream": True, "stream_options": {"include_usage": True}}
    with server.http.stream("POST", COMPLETIONS, json=body) as response:
        server.process.terminate()
        *_, usage, done = filter(None, response.iter_lines())
    assert (json.loads(usage[6:])["usage"]["completion_tokens"], done) == (400, "data: [DONE]")
    assert server.process.wait(120) == 0
    wait_until(lambda: ended(started), "its processes to end", seconds=20)
    assert "Traceback" not in server.log()
    assert "raylet" not in server.log().removeprefix(earlier)  # Ray rightly reports a replica killed earlier
    with pytest.raises(httpx.ConnectError):
        server.http.get("/health")
