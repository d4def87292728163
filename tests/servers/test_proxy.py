"""A task's address, and servers on other hosts."""

import http.client
import json
import socket
import ssl
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest

from celery_gpu.errors import ServerError, ServerLost
from celery_gpu.servers import api, vllm
from celery_gpu.testing import wait_until

from .doubles import Vllm

CHAT = "/v1/chat/completions"


def asking(prompt):
    return {"messages": [{"role": "user", "content": prompt}], "stream": True}


def ask(resident, prompt="hi"):
    with resident.for_task("t") as server:
        return list(server.chat(prompt))


@pytest.fixture
def remote(load, serve):
    """`remote(Vllm(), Vllm())` gives a resident for those, whose clock is `resident.now`."""
    with ExitStack() as stack:

        def start(*doubles, tls=None, **options):
            urls = [serve(double, tls=tls).url for double in doubles]
            resident = stack.enter_context(load(vllm("m", url=urls, remote=True, **options)))
            resident.now = resident._endpoints._clock()
            resident._endpoints._clock = lambda: resident.now
            return resident

        yield start


def with_urllib(url):
    with urllib.request.urlopen(url + CHAT, json.dumps(asking("forever")).encode()) as response:
        response.read()


def with_httpx(url):
    httpx.post(url + CHAT, json=asking("forever"), timeout=None)


def with_openai(url):
    from openai import OpenAI

    with OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        list(client.chat.completions.create(model="tiny", **asking("forever")))


@pytest.mark.parametrize("client", [with_urllib, with_httpx, with_openai])
def test_a_revoke_stops_the_generation_of_that_task_alone_whatever_its_client(remote, client):
    resident = remote(double := Vllm())

    def task():
        with resident.for_task("revoked") as server:
            client(server.url)

    with ThreadPoolExecutor() as pool, resident.for_task("other") as server:
        other, revoked = server.chat("forever"), pool.submit(task)
        next(other)
        wait_until(lambda: len(double.generating) == 2)
        resident.interrupt("revoked")
        assert revoked.exception(30) and not isinstance(revoked.exception(), ServerLost)
        wait_until(lambda: len(double.generating) == 1)
        assert next(other) == "." and len(double.sent_to(CHAT)) == 2
    wait_until(lambda: not double.generating)  # nor does a request outlive its task


def test_a_revoke_ends_the_wait_for_a_server_that_has_not_begun_to_answer(remote):
    resident = remote(double := Vllm())
    double.awake.clear()
    with ThreadPoolExecutor() as pool:
        task = pool.submit(ask, resident)
        wait_until(lambda: double.sent_to(CHAT))
        resident.interrupt("t")
        assert "This task was stopped" in str(task.exception(30))


def test_an_address_is_reused_but_serves_nothing_between_tasks(remote):
    resident = remote(Vllm())
    with resident.for_task("first") as first:
        pass
    assert "is over" in httpx.get(f"{first.url}/health").text
    with resident.for_task("second") as second:
        assert second.url == first.url and httpx.get(f"{first.url}/health").status_code == 200


def test_large_chunked_requests_and_any_text_arrive_whole(remote):
    text = 'é\u2028"\r' + "x" * 2**21
    with remote(Vllm()).for_task("t") as server:
        assert list(server.chat(text)) == [text]
        connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
        body = json.dumps(asking("in pieces")).encode()
        connection.request("POST", CHAT, iter([body[:9], body[9:]]), {"Expect": "100-continue"})
        assert b"pieces" in connection.getresponse().read()


def test_a_websocket_passes_through(remote):
    with remote(Vllm()).for_task("t") as server, socket.socket() as connection:
        connection.connect(("127.0.0.1", urlsplit(server.url).port))
        connection.sendall(
            b"GET /ws HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        )
        answer = connection.makefile("rb")
        assert b" 101 " in answer.readline()
        http.client.parse_headers(answer)
        connection.sendall(b" again")
        assert answer.read(11) == b"hello again"


@pytest.fixture
def tls(tmp_path):
    """A server's side of TLS, with a certificate that nobody trusts in server.pem."""
    pem = tmp_path / "server.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    api.tls.cache_clear()
    yield context
    api.tls.cache_clear()


def test_a_server_behind_tls_a_path_and_a_key_is_reached(remote, tls, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "server.pem"))
    resident = remote(Vllm(prefix="/team", key="sesame"), tls=tls, api_key="sesame")
    assert ask(resident, "a b") == ["a", "b"]


def test_a_certificate_that_is_not_trusted_is_refused(remote, tls):
    with pytest.raises(ServerError, match="CERTIFICATE_VERIFY_FAILED"):
        remote(Vllm(), tls=tls)


def test_tasks_go_to_the_least_busy_server_counting_other_peoples_requests(remote):
    resident = remote(a := Vllm(), b := Vllm(), crowded := Vllm(others=2))
    with ExitStack() as tasks:
        for number in range(4):
            list(tasks.enter_context(resident.for_task(str(number))).chat("hi"))
        assert [len(each.sent_to(CHAT)) for each in (a, b, crowded)] == [2, 2, 0]
    assert resident.health().parts == ((a.url, "idle"), (b.url, "idle"), (crowded.url, "busy"))


def test_a_server_that_is_down_costs_no_task_and_is_used_again_when_it_is_back(remote, serve):
    resident = remote(down := Vllm(), up := Vllm())
    down.stop()
    assert [ask(resident) for _ in range(5)] == [["hi"]] * 5
    back = serve(Vllm(), down.port)
    resident.now += 60
    resident.health()
    for _ in range(4):
        ask(resident)
    assert (len(back.sent_to(CHAT)), len(up.sent_to(CHAT))) == (2, 7)


def test_a_server_that_fails_requests_is_paused_even_though_it_passes_probes(remote):
    resident = remote(bad := Vllm(status=500), Vllm())

    def failures(count):
        with ThreadPoolExecutor(1) as pool:
            return sum(bool(pool.submit(ask, resident).exception()) for _ in range(count))

    assert failures(10) == 3
    assert "is paused after 3 failures" in resident.health().detail
    assert failures(4) == 0
    resident.now += 2
    assert failures(4) == 1
    bad.status = 200
    resident.now += 3
    assert failures(4) == 0 and len(bad.sent_to(CHAT)) == 6


def test_a_silent_server_is_stale_after_30_seconds_and_dead_after_60(remote):
    resident = remote(double := Vllm())
    double.stop()
    states = []
    for seconds in (29, 2, 28, 2):
        resident.now += seconds
        states.append(resident.health().state)
    assert states == ["idle", "stale", "stale", "dead"]


def test_a_task_is_freed_from_one_of_several_servers_that_hangs(remote, monkeypatch):
    monkeypatch.setattr("celery_gpu.servers.backends.vllm.PROBE_SECONDS", 0.3)
    resident = remote(hung := Vllm(), Vllm())
    hung.awake.clear()
    with ThreadPoolExecutor() as pool:
        task = pool.submit(ask, resident)
        wait_until(lambda: hung.sent_to(CHAT))
        resident.now += 61
        assert resident.health().parts[0] == (hung.url, "dead")
        assert isinstance(task.exception(30), ServerLost)
    wait_until(lambda: resident.health().state == "idle")
    assert ask(resident) == ["hi"]


def test_a_server_that_breaks_off_loses_the_task_but_a_tasks_own_error_is_its_own(remote):
    resident = remote(Vllm(), Vllm())
    with pytest.raises(ServerLost, match="closed in mid-answer"):
        ask(resident, "one die")
    with pytest.raises(KeyError), resident.for_task("t") as server:
        server.get("/v1/models")["nothing"]


def test_a_sleeping_vllm_gets_no_request(remote):
    resident = remote(asleep := Vllm(dev_mode=True, asleep=True), Vllm())
    assert resident.health().parts[0] == (asleep.url, "dead")  # though its neighbour has no such route
    assert [ask(resident), ask(resident), asleep.sent_to(CHAT)] == [["hi"], ["hi"], []]
