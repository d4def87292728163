"""A RabbitMQ server on loopback."""

import os
import secrets
from pathlib import Path

from celery_gpu.local.process import free_port
from celery_gpu.local.programs import find_program
from celery_gpu.local.server import LocalServer

_NODE = "rabbit@localhost"
_ERLANG_FLAGS = (
    "+S 1:1 +SDcpu 1:1 +SDio 2 +sbwt none +sbwtdcpu none +sbwtdio none +Q 8192",
    # A node that is named here, and listens for no other, needs neither epmd nor a distribution port.
    f"-sname {_NODE} -start_epmd false -dist_listen false",
    "-noinput",
)


def find_server() -> Path:
    program = find_program("rabbitmq-server", package="rabbitmq-server>=4").resolve()
    # Packages put a wrapper on PATH, which changes the user and hides the log.
    scripts = (program.with_name("rabbitmq-server"), Path("/usr/lib/rabbitmq/bin/rabbitmq-server"))
    return scripts[1] if program.parent == Path("/usr/sbin") and scripts[1].exists() else scripts[0]


class LocalRabbitMQ(LocalServer):
    """A server for a `with` block. After `kill()` or `stop()`, `start()` uses the same port and data.

    `options` are more lines for rabbitmq.conf, such as "consumer_timeout = 60000". Without a `folder`,
    a temporary one is used and removed at the end.
    """

    def __init__(self, *options: str, port: int | None = None, folder: Path | None = None) -> None:
        program = find_server()
        self._take_place("rabbitmq", port, folder)
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        config = self.folder / "rabbitmq.conf"
        config.write_text("\n".join([f"listeners.tcp.default = 127.0.0.1:{self.port}", *options, ""]))
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RABBITMQ_", "ERL_"))}
        erlang = [folder / "bin" for folder in program.parents if (folder / "conda-meta").is_dir()]
        unused = str(free_port())  # RabbitMQ insists on knowing a distribution port
        env = inherited | {
            "ERL_EPMD_PORT": unused,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "PATH": os.pathsep.join([*map(str, erlang[:1]), *os.get_exec_path()]),
            "HOME": str(self.folder),
            "ERL_CRASH_DUMP_SECONDS": "0",
            "RABBITMQ_ALLOW_INPUT": "1",  # the script then becomes the server, so that signals reach it
            "RABBITMQ_NODENAME": _NODE,
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": " ".join(
                [
                    # A delay that ends during a restart would otherwise take three more minutes.
                    "-rabbit dead_letter_worker_publisher_confirm_timeout 3000",
                    *_ERLANG_FLAGS,
                    f"-erl_epmd_port {unused}",
                    f"-setcookie c{secrets.token_hex(16)}",
                ]
            ),
            "RABBITMQ_CONFIG_FILE": str(config),
            "RABBITMQ_CONFIG_FILES": str(self.folder / "conf.d"),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "rabbitmq-env.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
        }
        super().__init__(f"RabbitMQ on port {self.port}", [program], self.folder / "rabbitmq.log", env)

    def start(self) -> None:
        super().start()
        self.wait_for_log("Server startup complete", timeout=120)
