"""Each example on its real models, run from a copy of examples/ with the commands in its docstring."""

import importlib.util
import json
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import openai
import pytest

from celery_gpu.local import LocalProcess, free_port
from celery_gpu.testing import wait_until

from ..harness import missing

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[2]
PATIENCE = 600  # a first run downloads the models


class Example:
    def __init__(self, open_cluster, stack):
        self.open_cluster, self.stack = open_cluster, stack

    def start_worker(self, described_in):
        command = re.search(r"celery -A (\w+) worker (.*)", Path(described_in).read_text())
        # One thread each, since several runners share a few cores.
        self.cluster = self.open_cluster(command[1], env={"OMP_NUM_THREADS": "1"})
        self.worker = self.cluster.start_worker(*shlex.split(command[2]), wait=False)
        self.worker.wait_for_log(" ready.", PATIENCE)  # without a ping, which would import the app here

    def python(self, *arguments):
        done = subprocess.run(
            [sys.executable, *arguments],
            env=self.cluster.environ(),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def serve(self, *arguments):
        """A client for the web server that these arguments, followed by a port, start."""
        port = free_port()
        command = [sys.executable, *arguments, str(port)]
        server = LocalProcess("web", command, self.cluster.folder / "web.log", self.cluster.environ())
        self.stack.callback(server.close)
        server.start()
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False)

        def answers():
            with suppress(httpx.ConnectError):
                return client.get("/")

        server.wait_for(answers, "listening", 120)
        return self.stack.enter_context(closing(client))

    def loads(self):
        return re.findall(r"Loaded (\S+)", self.worker.log)


@pytest.fixture
def example(gpu_cluster, tmp_path, monkeypatch):
    for library in ("torch", "sentence_transformers", "fastapi", "uvicorn", "django"):
        if not importlib.util.find_spec(library):
            missing(library)
    leftovers = shutil.ignore_patterns("tunes", "db.sqlite3")
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "copy", ignore=leftovers))
    with ExitStack() as stack:
        yield Example(gpu_cluster, stack)


def test_the_quickstart_prints_what_its_page_says(example):
    page = ROOT / "docs/quickstart.md"
    example.start_worker(page)
    call, printed = re.search(r'python -c "(.*)"\n# (.*)', page.read_text()).groups()
    assert example.python("-c", call).strip() == printed
    assert "minilm" in example.cluster.celery("gpu", "status").stdout


def test_a_search_is_answered_while_a_reindex_waits_in_its_lane(example):
    example.start_worker("search.py")
    web = example.serve("-m", "uvicorn", "search:api", "--port")

    def search(query):
        return web.get("/search", params={"q": query, "top": 1}).json()

    assert search("kitten") == {"indexed": 0, "hits": []}
    texts = ["Cats purr when they are content.", "The rent is due on Friday."]
    assert web.put("/index", json=texts).status_code == 202
    wait_until(lambda: search("kitten")["indexed"], PATIENCE)

    texts += ["The volcano erupted at dawn.", *(f"Parcel {n} has left the depot. " * 4 for n in range(2997))]
    web.put("/index", json=texts)
    redis = example.cluster.redis.client()
    wait_until(lambda: redis.llen("batch.all-MiniLM-L6-v2") > 100, 60)
    assert search("paying the landlord") == {"indexed": 2, "hits": [texts[1]]}
    assert redis.llen("batch.all-MiniLM-L6-v2")

    wait_until(lambda: not redis.llen("batch.all-MiniLM-L6-v2") and search("lava")["indexed"] > 2, PATIENCE)
    assert search("lava") == {"indexed": len(texts), "hits": [texts[2]]}
    assert example.loads() == ["all-MiniLM-L6-v2"]
    assert "ended unexpectedly" not in example.worker.log


def test_two_customers_are_served_through_a_flood_a_cancel_and_a_reload(example):
    if not shutil.which("espeak-ng"):
        missing("espeak-ng")
    subprocess.run(["espeak-ng", "-s", "140", "-w", "note.wav", "This is a wonderful day."], check=True)
    audio = Path("note.wav").read_bytes()
    example.start_worker("service.py")
    web = example.serve("-m", "uvicorn", "service:api", "--port")
    acme, globex = ({"Authorization": f"Bearer {name}"} for name in ("acme", "globex"))

    def call():
        answer = web.post("/calls", content=audio, headers=acme).raise_for_status().json()
        assert "wonderful" in answer["text"].lower() and answer["mood"] == "positive"

    call()
    assert web.post("/backlog?copies=300", content=audio, headers=globex).json() == {"queued": 300}
    call()
    assert web.delete("/backlog", headers=globex).json()["cancelled"] > 280
    assert web.delete("/backlog", headers=globex).json() == {"cancelled": 0}

    with ThreadPoolExecutor(1) as thread:
        reloading = thread.submit(example.cluster.celery, "gpu", "reload", "sentiment", "--wait")
        while not reloading.done():
            call()
    assert "is reloaded" in reloading.result().stdout
    call()

    with httpx.Client(trust_env=False) as direct:
        client = openai.OpenAI(base_url=f"{web.base_url}/v1", api_key="acme", http_client=direct)

        def ask(text, tokens):
            messages = [{"role": "user", "content": text}]
            return client.chat.completions.create(model="", messages=messages, max_tokens=tokens, stream=True)

        with ask("Write a very long story.", 2000) as abandoned:
            next(abandoned)
        example.worker.wait_for_log("Terminating", PATIENCE)
        pieces = [chunk.choices[0].delta.content for chunk in ask("What is the capital of France?", 10)]
    assert len(pieces) > 1
    assert example.loads().count("SmolLM2-135M-Instruct") == 1
    assert "raised unexpected" not in example.worker.log


def test_django_reviews_are_rated_by_a_worker(example, monkeypatch):
    monkeypatch.chdir("django_site")
    example.start_worker("manage.py")
    example.python("manage.py", "migrate", "--run-syncdb")
    web = example.serve("manage.py", "runserver", "--noreload")
    for text in ("It broke on the second day.", "Wonderful, I use it daily."):
        assert web.post("/reviews", data={"text": text}).status_code == 202

    def ratings():
        return [review["sentiment"] for review in web.get("/reviews").json()["reviews"]]

    wait_until(lambda: all(ratings()), PATIENCE)
    assert ratings() == ["negative", "positive"]
    assert "4 GiB" in example.cluster.celery("gpu", "status").stdout


def test_speech_is_transcribed_summarised_and_embedded_one_model_at_a_time(example):
    if not shutil.which("espeak-ng"):
        missing("espeak-ng")
    spoken = {
        "meeting": "The meeting has moved to Friday, because the manager is ill. The meeting will start "
        "at ten in the big room. Please tell the whole team, and bring the new sales figures with you. "
        "Thank you.",
        "rain": "Heavy rain is expected in the north tomorrow. The rain may close roads and schools. People "
        "should stay at home if they can, and listen to the radio for more news during the day. Good night.",
    }
    for word, text in spoken.items():
        subprocess.run(["espeak-ng", "-s", "140", "-w", f"{word}.wav", text], check=True)
    example.start_worker("speech.py")
    lines = example.python("speech.py", *(f"{word}.wav" for word in spoken)).splitlines()

    for word, note in zip(spoken, map(json.loads, lines), strict=True):
        assert word in note["text"].lower()
        assert word in note["summary"].lower()
        assert len(note["summary"]) < len(note["text"])
        assert len(note["vector"]) == 384
        assert sum(x * x for x in note["vector"]) == pytest.approx(1, abs=1e-3)
    assert example.loads()[:3] == ["whisper-tiny", "t5", "all-MiniLM-L6-v2"]
    assert example.worker.log.count("to make room for") >= 2


def test_a_sweep_finds_the_best_rate_while_inference_goes_on(example):
    example.start_worker("sweep.py")
    output = example.python("sweep.py")
    assert "Before training: positive" in output
    assert output.count("While training: negative") >= 2
    runs = re.findall(r"Learning rate (\S+): loss (\S+)", output)
    assert [float(rate) for rate, _ in runs] == [2e-4, 2e-6, 2e-8]
    assert float(runs[0][1]) < float(runs[-1][1]) * 0.75
    assert sum(name.startswith("distilbert") for name in example.loads()) == 1


def test_fine_tunes_saved_after_the_worker_started_each_give_their_own_answer(example):
    example.start_worker("variants.py")
    assert example.python("variants.py").splitlines() == [
        "I love my puppy: happy animals",
        "I hate this train: angry transport",
    ]
    assert example.loads().count("classifier") == 1
