"""`celery gpu run`"""

import json
import os
import pty
import signal
import sys

import pytest

from celery_gpu.ledger import idle
from celery_gpu.ledger.idle import Idleness, IdleWaiter
from celery_gpu.testing import wait_until
from celery_gpu.units import GIB, MIB

from .conftest import labels, python, said, wait_for_line

RUN = [sys.executable, "-m", "celery", "gpu", "run"]


def events(log):
    return [json.loads(line) for line in log.read_text().splitlines(True) if line.endswith("\n")]


def wait_for_reason(log, words):
    wait_until(lambda: log.exists() and any(words in each["message"] for each in events(log)))


def test_the_command_gets_its_cards_arguments_and_input_and_its_status_comes_back(host, spawn):
    simulated, cards = host("8GB", "24GB", "24GB")
    script = 'read line; echo "$CUDA_VISIBLE_DEVICES|$line|$*"; exit 7'
    job = spawn([*RUN, "--gpus", "2", "--vram", "10gb", "sh", "-c", script, "sh", "--vram", "$HOME; *"])
    assert job.communicate("hi\n") == (f"{simulated[1].uuid},{simulated[2].uuid}|hi|--vram $HOME; *\n", "")
    assert job.returncode == 7
    assert [card.entries() for card in cards] == [[], [], []]


def test_it_says_why_it_waits_and_runs_when_there_is_room(host, spawn, tmp_path):
    _, [card] = host("8GB")
    holder, log = card.reserve(6 * GIB, "training", pid=0), tmp_path / "log"
    job = spawn([*RUN, "--vram", "4GB", "--label", "exp-1", "--log", log, "--", "true"])
    wait_for_reason(log, "exp-1 needs 4 GiB")
    holder.release()
    assert "reserved by training (6 GiB)" in job.communicate()[1]
    waiting, started, finished = events(log)
    assert (waiting["event"], waiting["devices"][0]["room"]) == ("waiting", 2 * GIB)
    assert (started["event"], started["indexes"], finished["status"]) == ("started", [0], 0)


def test_on_a_timeout_the_command_is_not_run(host, spawn, tmp_path):
    simulated, _ = host("8GB")
    with simulated[0].allocate(GIB):
        job = spawn([*RUN, "--exclusive", "--timeout", "0.1", "--log", "-", "touch", tmp_path / "ran"])
        last = json.loads(job.communicate()[1].splitlines()[-1])
    assert (job.returncode, last["event"]) == (75, "timeout")
    assert "1 GiB is in use, over 256 MiB" in last["message"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--vram", "9GB", "true"], 1, "can never fit"),
        (["--vram", "8", "true"], 1, "--vram is '8', which has no unit"),
        (["--vram", "1GB", "--exclusive", "true"], 1, "Give only one"),
        (["--vram", "1GB", "--idle-readings", "1", "true"], 1, "applies only to whole GPUs"),
        (["--vram", "8GB", "no-such-program"], 127, "no such command"),
        (["--vram", "8GB", __file__], 126, "not executable"),
    ],
)
def test_a_mistake_is_reported_before_any_wait(host, spawn, arguments, status, message):
    _, [card] = host("8GB")
    card.reserve(8 * GIB, "holder", pid=0)
    job = spawn([*RUN, *arguments])
    assert message in job.communicate()[1]
    assert job.returncode == status


def test_signals_are_passed_on_and_a_fatal_one_shows_in_the_status(host, spawn):
    host("8GB")
    code = """
        numbers = {signal.SIGINT, signal.SIGHUP, signal.SIGUSR1}
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        print("ready", flush=True)
        while True:
            print(signal.sigwait(numbers).name, flush=True)
    """
    job = spawn(["env", "--default-signal", *RUN, "--vram", "1GB", *python(code)], start_new_session=True)
    said(job)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        job.send_signal(number)
        assert said(job) == number.name
    job.terminate()
    assert job.wait() == 128 + signal.SIGTERM


def test_ctrl_c_reaches_the_command_once(host, spawn):
    host("8GB")
    code = """
        numbers = {signal.SIGINT, signal.SIGTERM}
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        print("ready", flush=True)
        while True:
            print(signal.Signals(signal.sigwaitinfo(numbers).si_signo).name, flush=True)
    """
    keyboard, terminal = pty.openpty()
    command = ["setsid", "--ctty", "env", "--default-signal", *RUN, "--vram", "1GB", *python(code)]
    job = spawn(command, stdin=terminal)
    said(job)
    job.send_signal(signal.SIGSTOP)  # so that a second signal could not merge with the first
    os.write(keyboard, b"\x03")
    assert said(job) == "SIGINT"
    job.send_signal(signal.SIGCONT)
    job.terminate()
    assert said(job) == "SIGTERM"
    os.killpg(job.pid, signal.SIGKILL)
    os.close(keyboard), os.close(terminal)


def test_the_reservation_lasts_as_long_as_the_command_when_the_wrapper_is_killed(host, spawn):
    _, [card] = host("8GB")
    script = "exec 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&-; echo $$; read line"
    job = spawn([*RUN, "--vram", "6GB", "sh", "-c", script])
    pid = int(said(job))
    wait_until(lambda: card.entries()[0].pid == pid)
    job.kill()
    job.wait()
    assert card.usage().room == 2 * GIB
    job.stdin.close()
    wait_until(lambda: not card.entries())


def test_a_daemon_that_the_command_leaves_behind_does_not_keep_the_reservation(host, spawn):
    _, [card] = host("8GB")
    job = spawn([*RUN, "--vram", "6GB", "sh", "-c", "exec 3<&0; cat <&3 &"])
    assert job.wait() == 0 and card.entries() == []


def test_memory_held_by_the_commands_children_is_not_counted_twice(host, spawn):
    _, [card] = host("8GB")
    inner = python("memory = allocate('4GB'); stay()")
    said(spawn([*RUN, "--vram", "5GB", "sh", "-c", '"$@"; true', "sh", *inner]))
    assert (card.usage().foreign, card.usage().room) == (0, 3 * GIB)
    wait_until(lambda: card.entries()[0].held == 4 * GIB)


def test_a_command_does_not_wait_for_the_run_that_it_is_inside(host, spawn):
    host("8GB")
    job = spawn([*RUN, "--vram", "5GB", *RUN, "--vram", "5GB", "true"])
    assert "wait for ever" in job.communicate()[1] and job.returncode == 1


def test_exclusive_drains_the_card_and_then_counts_idle_readings(host, spawn, tmp_path):
    simulated, [card] = host("8GB")
    model, log = card.reserve(GIB, "model", pid=0, evictable=True), tmp_path / "log"
    with simulated[0].allocate(MIB):
        job = spawn([*RUN, "--exclusive", "--idle-interval", "50ms", "--log", log, "echo", "ran"])
        wait_for_line(card, "echo")
        assert card.reserve(GIB, "late") is None
        model.release()
        wait_for_reason(log, f"compute processes are running (pid {os.getpid()})")
    assert job.communicate()[0] == "ran\n"
    reasons = [each["message"] for each in events(log) if "idle reading" in each["message"]]
    assert [reason[-7:] for reason in reasons] == ["1 of 3.", "2 of 3."]
    assert simulated[0].peak == MIB


def test_through_the_nvidia_driver_utilization_and_a_process_without_a_figure_both_count(
    behind_nvml, spawn, tmp_path
):
    (cards, env), log = behind_nvml("8GB"), tmp_path / "log"
    (cards[0].folder / "no_figures").write_text("1")
    cards[0].set_utilization(6)
    with cards[0].allocate(MIB):
        job = spawn([*RUN, "--idle-interval", "0", "--log", log, "printenv", "CUDA_VISIBLE_DEVICES"], env=env)
        wait_for_reason(log, f"running (pid {os.getpid()}) and utilization is 6%, over 5%")
    wait_for_reason(log, "not idle: utilization is 6%")
    cards[0].set_utilization(5)
    assert said(job) == cards[0].uuid


def test_a_timeout_lets_the_readings_of_an_idle_card_finish(host, spawn):
    host("8GB")
    assert spawn([*RUN, "--timeout", "0", "--idle-interval", "20ms", "true"]).wait() == 0


def idle_waiter(cards, **limits):
    return IdleWaiter(Idleness(interval=0, **limits), cards, 0, rank=0, label="bench", exclusive=True)


@pytest.mark.parametrize("upset", ["memory", "fault"])
def test_idle_readings_must_come_in_a_row(host, upset):
    simulated, cards = host("8GB")
    simulated[0].hide_processes()
    waiter = idle_waiter(cards)
    assert waiter.try_reserve() is None
    with simulated[0].allocate(257 * MIB if upset == "memory" else 0):
        simulated[0].fail("lost" if upset == "fault" else "")
        assert waiter.try_reserve() is None
    simulated[0].recover()
    with simulated[0].allocate(256 * MIB):
        assert [bool(waiter.try_reserve()) for _ in range(3)] == [False, False, True]


def test_a_drained_card_that_stays_busy_goes_back_to_the_workers(host, monkeypatch):
    simulated, [card] = host("8GB")
    with simulated[0].allocate(MIB):
        waiter = idle_waiter([card], readings=1)
        assert labels(card.usage().waiters) == ["bench"]
        monkeypatch.setattr(idle, "PATIENCE", 0)
        assert waiter.try_reserve() is None and not card.has_waiters()
        assert idle_waiter([card], readings=1, processes=1).try_reserve()
