"""Stand-ins for model servers, with the habits of the real ones that the plugin has to live with.

Tests start them in a thread with `running(...)`. A worker starts them as `doubles.py KIND <the real flags>`.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

MIB = 2**20


def take(size, device=0):
    """Memory on a simulated card, if there is one."""
    if "simulated" not in os.environ.get("CELERY_GPU_DEVICES", ""):
        return None
    from celery_gpu.testing import allocate

    return allocate(f"{int(size)}B", device)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle_any(self):
        double, url = self.server.double, urlsplit(self.path)
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(data) if data else dict(parse_qsl(url.query))
        path = url.path.removeprefix(double.prefix)
        double.requests.append((path, body))
        double.awake.wait()
        if double.key and self.headers.get("Authorization") != f"Bearer {double.key}":
            return self.answer(401, {"error": "Unauthorized"})
        if path == "/ws":
            return self.echo()
        route = "history" if path.startswith("/history/") else path.strip("/").replace("/", "_")
        found = getattr(double, f"on_{route}", None)
        result = found(path.rpartition("/")[2] if route == "history" else body) if found else (404, {})
        if isinstance(result, tuple):
            return self.answer(*result)
        return self.stream(result) if hasattr(result, "__next__") else self.answer(200, result)

    do_GET = do_POST = do_DELETE = handle_any

    def answer(self, status, value):
        data = value if isinstance(value, bytes) else b"" if value is None else json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def stream(self, pieces):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.close_connection = True
        with contextlib.closing(pieces), contextlib.suppress(OSError):
            for piece in pieces:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(piece.encode()), piece.encode()))
            self.wfile.write(b"0\r\n\r\n")

    def echo(self):
        self.wfile.write(b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\nhello")
        while data := self.connection.recv(100):
            self.wfile.write(data)


class Double:
    """Answers OpenAI's chat route with the prompt's words. "forever" never ends, and "die" is a crash."""

    key = prefix = ""
    status = 200
    own_process = False

    def __init__(self, **settings):
        self.requests, self.generating, self.awake = [], set(), threading.Event()
        self.awake.set()  # cleared, it accepts connections and answers nothing
        vars(self).update(settings)

    def sent_to(self, path):
        return [body for each, body in self.requests if each == path]

    def on_double(self, _):
        told = {
            key: v for key, v in os.environ.items() if key.startswith(("CUDA_", "VLLM_", "OLLAMA_", "LLAMA_"))
        }
        child = getattr(self, "child", None)
        return {
            "pid": os.getpid(),
            "child": child,
            "argv": sys.argv,
            "env": told,
            "busy": len(self.generating),
        }

    def on_v1_chat_completions(self, body):
        return self.words(body["messages"][-1]["content"]) if self.status == 200 else (self.status, {})

    def words(self, prompt):
        def event(delta, reason=None):
            choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
            return f"data: {json.dumps({'choices': choices}, ensure_ascii=False)}\n\n"

        self.generating.add(mine := object())
        try:
            for word in prompt.split(" "):
                while word == "forever":
                    yield event({"content": "."})
                    time.sleep(0.01)
                if word == "die" or (word.startswith("die-once:") and first_time(word[9:])):
                    if self.own_process:
                        print("CUDA error: an illegal memory access", flush=True)
                        os._exit(3)
                    raise ConnectionResetError
                yield event({"content": word})
            yield event({}, "abort" if prompt.endswith("abort") else "stop") + "data: [DONE]\n\n"
        finally:
            self.generating.discard(mine)


def first_time(path):
    with contextlib.suppress(FileExistsError), open(path, "x"):
        return True
    return False


class Vllm(Double):
    model, dev_mode, asleep, engine_dead, others, size = "tiny", False, False, False, 0, 0

    def start(self, argv):
        parser = argparse.ArgumentParser()
        parser.add_argument("--served-model-name")
        parser.add_argument("--gpu-memory-utilization", type=float, default=0.92)
        parser.add_argument("--tensor-parallel-size", type=int, default=1)
        parser.add_argument("--enable-sleep-mode", action="store_true")
        flags = parser.parse_known_args(argv)[0]
        self.model, self.cards = flags.served_model_name, range(flags.tensor_parallel_size)
        self.dev_mode = flags.enable_sleep_mode and os.environ.get("VLLM_SERVER_DEV_MODE") == "1"
        if self.model == "./nothing":
            sys.exit("OSError: ./nothing is not a local folder and is not a valid model identifier")
        self.child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"]).pid
        if not (card := simulated_card()):
            return
        before = card.read()
        self.size = int(flags.gpu_memory_utilization * card.total)
        if before.free < self.size:
            sys.exit("ValueError: Free memory on device on startup is less than desired utilization")
        time.sleep(0.2)
        if card.read().used != before.used:
            sys.exit("AssertionError: Error in memory profiling")
        self.hold(self.size)

    def hold(self, size):
        self.memory = None
        self.memory = [take(size, card) for card in self.cards] if self.size else None

    def on_health(self, _):
        return (503 if self.engine_dead else 200), None

    def on_v1_models(self, _):
        return {"data": [{"id": self.model}]}

    def on_metrics(self, _):
        running = len(self.generating) + self.others
        return f'# HELP\nvllm:num_requests_running{{engine="0",model_name="m"}} {running}.0\n'.encode()

    def on_is_sleeping(self, _):
        return {"is_sleeping": self.asleep} if self.dev_mode else (404, {})

    def on_sleep(self, query):
        self.engine_dead |= bool(self.generating) or query["level"] != "1"

        def fall_asleep():
            self.hold(self.size // 20)
            self.asleep = True

        threading.Timer(0.05, fall_asleep).start()

    def on_wake_up(self, _):
        self.hold(self.size)
        self.asleep = False

    def on_v1_chat_completions(self, body):
        self.engine_dead |= self.asleep
        return (
            (500, {"error": "EngineDeadError"}) if self.engine_dead else super().on_v1_chat_completions(body)
        )


def simulated_card():
    if "simulated" not in (setting := os.environ.get("CELERY_GPU_DEVICES", "")):
        return None
    from celery_gpu.devices import simulated

    return simulated.visible_cards(simulated.folder_in(setting))[0]


class Llama(Double):
    """With `router`, it has the models "good" and "corrupt"."""

    router, loading_probes = False, 2

    def start(self, argv):
        self.memory = take(MIB) if "none" not in argv else None

    def on_health(self, _):
        self.loading_probes -= 1
        return (
            (503, {"error": {"message": "Loading model"}}) if self.loading_probes >= 0 else {"status": "ok"}
        )

    def on_v1_models(self, _):
        if not self.router:
            return {"data": [{"id": "only"}]}
        states = vars(self).setdefault(
            "states", {name: {"value": "unloaded"} for name in ("good", "corrupt")}
        )
        return {"data": [{"id": name, "status": status} for name, status in states.items()]}

    def on_models_load(self, body):
        failed = {"value": "unloaded", "failed": True, "exit_code": 1}
        self.states[body["model"]] = {"value": "loading"}
        return self.soon(body["model"], {"value": "loaded"} if body["model"] == "good" else failed)

    def on_models_unload(self, body):
        return self.soon(body["model"], {"value": "unloaded"})

    def soon(self, model, status):
        threading.Timer(0.05, self.states.update, [{model: status}]).start()
        return {"success": True}


class Ollama(Double):
    size, spilled, loaded, loads, lost_unloads = 1024 * MIB, 0, None, 0, 0
    stuck = False  # it answers no prompt until the model is loaded anew
    crash = "model runner has unexpectedly stopped"

    def __init__(self, **settings):
        super().__init__(**settings)
        self.models = {"Tiny:latest": {}, "embedder:latest": {}}

    def start(self, argv):
        self.spilled = 0

    def on_api_tags(self, _):
        return {"models": [{"name": name, "size": self.size} for name in self.models]}

    def on_api_show(self, body):
        shape = {"block_count": 32, "embedding_length": 4096, "attention.head_count": 32}
        shape["attention.head_count_kv"] = 8
        info = {"general.architecture": "llama", **{f"llama.{key}": v for key, v in shape.items()}}
        return {
            "capabilities": ["embedding" if "embed" in body["model"] else "completion"],
            "model_info": info,
        }

    def on_api_ps(self, _):
        return {"models": [self.loaded] if self.loaded else []}

    def on_api_create(self, body):
        self.models[body["model"]] = body["parameters"]

    def on_api_delete(self, body):
        del self.models[body["model"]]

    def schedule(self, body):
        options = {**self.models.get(body["model"], {}), **body.get("options", {})}
        context = options.get("num_ctx", 262144)
        if not self.loaded or self.loaded["context_length"] != context:
            self.loads += 1
            name = "embedder:latest" if "embed" in body["model"] else "Tiny:latest"
            on_gpu = 0 if options.get("num_gpu") == 0 else self.size - self.spilled
            self.loaded = {"name": name, "size": self.size, "size_vram": on_gpu, "context_length": context}
            self.memory = None
            self.memory = take(on_gpu)

    def drop(self):
        self.loaded = self.memory = None
        self.stuck = False

    def on_api_generate(self, body):
        if body.get("keep_alive") == 0 and not body.get("prompt"):
            self.lost_unloads -= 1
            if self.lost_unloads < 0:
                self.drop()
            return {"done_reason": "unload"}
        if "embed" in body["model"]:
            return 400, {"error": "this model does not support generate"}
        self.schedule(body)
        while self.stuck and body.get("prompt"):
            time.sleep(0.01)
        if body.get("prompt") == "crash":
            lines = [{"response": "a"}, {"error": self.crash}]
            return (json.dumps(line) + "\n" for line in lines)
        return {"response": body.get("prompt", ""), "done": True}

    def on_api_embed(self, body):
        self.schedule(body)
        return {"embeddings": []}

    def on_v1_chat_completions(self, body):
        self.schedule({"model": body["model"]})
        return super().on_v1_chat_completions(body)


class Comfy(Double):
    """A workflow is {"1": {"class_type": "Draw", "Hang", "Fail" or an unknown one}}."""

    old, held = False, 0  # an old one names jobs itself, and interrupts whatever runs

    def __init__(self, **settings):
        super().__init__(**settings)
        self.running, self.pending, self.history = [], [], {}
        self.lock = threading.RLock()

    def start(self, argv):
        pass

    def on_prompt(self, body):
        kind = body["prompt"]["1"]["class_type"]
        if kind not in ("Draw", "Hang", "Fail"):
            return 400, {"error": {"type": "invalid_prompt"}, "node_errors": {"1": f"no node {kind}"}}
        job = body["prompt_id"] if "prompt_id" in body and not self.old else str(uuid.uuid4())
        with self.lock:
            self.pending.append([0, job, kind])
            self.advance()
        return {"prompt_id": job, "node_errors": {}}

    def advance(self):
        if self.pending and not self.running:
            self.running = [job := self.pending.pop(0)]
            self.held, self.memory = 1024 * MIB, getattr(self, "memory", None) or take(1024 * MIB)
            failure = {"node_id": "1", "node_type": "Fail", "exception_type": "ValueError"}
            messages = [["execution_error", {**failure, "exception_message": "bad size\n"}]]
            if job[2] != "Hang":
                threading.Timer(0.03, self.finish, [messages if job[2] == "Fail" else []]).start()

    def finish(self, messages):
        with self.lock:
            image = {"filename": "a b&c.png", "subfolder": "out", "type": "output"}
            status = {"status_str": "error" if messages else "success", "messages": messages}
            outputs = {"9": {"images": [image], "animated": [False]}}
            self.history[self.running.pop()[1]] = {"status": status, "outputs": outputs}
            self.advance()

    def on_queue(self, body):
        with self.lock:
            self.pending = [job for job in self.pending if job[1] not in body.get("delete", ())]
            return None if body else {"queue_running": list(self.running), "queue_pending": self.pending}

    def on_history(self, job):
        return {job: self.history[job]} if job in self.history else {}

    def on_interrupt(self, body):
        with self.lock:
            if self.running and (self.old or body.get("prompt_id") in (None, self.running[0][1])):
                self.finish([["execution_interrupted", {}]])

    def on_view(self, query):
        return f"PNG {query['subfolder']}/{query['filename']}".encode()

    def on_free(self, _):
        threading.Timer(0.05, vars(self).update, [{"held": 0, "memory": None}]).start()

    def on_system_stats(self, _):
        return {"devices": [{"type": "cuda", "torch_vram_total": self.held}]}


class Listener(ThreadingHTTPServer):
    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, address)


@contextlib.contextmanager
def running(double, port=0, tls=None):
    """Gives `double`, which then has `url`, `port` and `stop()`."""
    with Listener(("127.0.0.1", port), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.double, double.port = double, server.server_port
        double.url = f"http{'s' if tls else ''}://127.0.0.1:{double.port}{double.prefix}"
        double.stop = lambda: (server.shutdown(), server.socket.close())
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield double
        finally:
            double.awake.set()
            server.shutdown()


def main(kind, *argv):
    double = {"vllm": Vllm, "llama": Llama, "ollama": Ollama, "comfy": Comfy}[kind](own_process=True)
    port = argv[argv.index("--port") + 1] if "--port" in argv else os.environ["OLLAMA_HOST"].split(":")[1]
    double.start(argv)
    with running(double, int(port)):
        threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
