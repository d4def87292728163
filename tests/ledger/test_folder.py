"""The ledger's files: shared between users, proof against junk, and never a reason to hang."""

import fcntl
import json
import os
import shutil
import signal
import stat
import tempfile
from dataclasses import asdict
from pathlib import Path

import pytest

from celery_gpu import ConfigurationError, DeviceError
from celery_gpu.ledger import Entry, Ledger, Waiter, files
from celery_gpu.testing import SimulatedCards, wait_until
from celery_gpu.units import GIB

from .conftest import labels, said


def test_a_killed_holder_frees_its_entry_and_its_file_is_reused(host, spawn):
    _, [card] = host("8GB")
    holder = spawn("held = ledgers()[0].reserve(8 * GIB, 'holder'); stay(held.path)")
    path = Path(said(holder))
    assert card.reserve(GIB, "small") is None
    holder.kill()
    holder.wait()
    reservation = card.reserve(8 * GIB, "next")
    assert reservation.path == path
    reservation.release()
    reservation.release()
    assert path.exists() and card.usage().entries == []


def test_a_forked_child_neither_releases_its_parents_entry_nor_keeps_it_alive(host, spawn):
    _, [card] = host("8GB")
    holder = spawn("""
        held = ledgers()[0].reserve(GIB, "holder")
        if os.fork():
            os.wait()
        else:
            held.release()
            stay()
    """)
    said(holder)
    assert labels(card.usage().entries) == ["holder"]
    holder.kill()
    wait_until(lambda: not card.usage().entries)


def test_junk_and_a_newer_versions_fields_do_no_harm(host):
    _, [card] = host("8GB")
    folder = card.page.folder
    newer = asdict(Entry("newer", 2 * GIB, 0)) | {"colour": "green", "held": {"now": "an object"}}
    contents = [json.dumps(newer).encode(), b"\xff\x00", b"[1]", b"{}", b'{"label":"x","size":-9,"pid":0}']
    opened = []
    for suffix, mode in ((".entry", fcntl.LOCK_SH), (".waiter", fcntl.LOCK_EX)):
        (folder / f"0{suffix}").mkdir()
        os.mkfifo(folder / f"1{suffix}")
        (folder / f"2{suffix}").symlink_to(folder / "notes.txt")
        for number, content in enumerate(contents, start=3):
            (folder / f"{number}{suffix}").write_bytes(content)
            opened.append((folder / f"{number}{suffix}").open())
            fcntl.flock(opened[-1], mode)
    (folder / "notes.txt").write_text("mine")
    assert card.usage().room == 6 * GIB and not card.has_waiters()
    assert Waiter([card], GIB, rank=0, label="\N{SNOWMAN}\ud800" * 5000).try_reserve()
    assert card.usage().room == 5 * GIB
    assert (folder / "notes.txt").read_text() == "mine"
    for file in opened:
        file.close()


def test_a_process_frozen_inside_the_mutex_is_named_and_the_ledger_recovers(host, spawn, monkeypatch):
    _, cards = host("8GB", "8GB")
    monkeypatch.setattr(files, "MUTEX_SECONDS", 0.2)
    frozen = spawn("""
        with ledgers()[0].page.locked():
            print("locked", flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
    """)
    said(frozen)
    with pytest.raises(DeviceError, match=f"GPU 0 is locked by process {frozen.pid}"):
        cards[0].reserve(GIB, "blocked")
    assert Waiter(cards, GIB, rank=0, label="flexible").try_reserve()[0].ledger is cards[1]
    frozen.send_signal(signal.SIGCONT)
    frozen.wait()
    assert cards[0].reserve(GIB, "served")


def test_a_deleted_folder_is_written_anew_by_those_who_hold_reservations(host):
    _, [card] = host("8GB")
    reservation = card.reserve(6 * GIB, "holder")
    shutil.rmtree(card.page.folder.parent)
    assert not card.has_waiters()
    assert card.usage().room == 2 * GIB
    reservation.release()
    assert card.usage().room == 8 * GIB


@pytest.mark.parametrize("what", ["*", "*/*.entry"])
def test_a_block_keeps_its_memory_when_its_files_are_deleted(host, spawn, what):
    _, [card] = host("8GB")
    assert said(spawn("with celery_gpu.reserve(vram='6GB'): stay()")) == "ready"
    assert card.reserve(6 * GIB, "newcomer") is None
    for path in card.page.folder.parent.glob(what):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert card.reserve(6 * GIB, "newcomer") is None
    wait_until(lambda: card.usage().room == 2 * GIB)


def test_the_default_folder_is_private_ignores_tmpdir_and_is_locked_against_cleaners(
    host, tmp_path, monkeypatch
):
    _, [card] = host("8GB")
    monkeypatch.setattr(files, "DEFAULT_PARENT", tmp_path)
    monkeypatch.setenv("TMPDIR", str(card.page.folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    folder = Ledger(None, card.device, None).page.folder.parent
    assert folder == tmp_path / f"celery-gpu-{os.getuid()}"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    cleaner = os.open(folder, os.O_RDONLY)
    with pytest.raises(BlockingIOError):
        fcntl.flock(cleaner, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(cleaner)


def test_a_link_in_place_of_the_default_folder_is_refused(host, tmp_path, monkeypatch):
    _, [card] = host("8GB")
    monkeypatch.setattr(files, "DEFAULT_PARENT", tmp_path)
    (tmp_path / f"celery-gpu-{os.getuid()}").symlink_to(card.page.folder)
    with pytest.raises(ConfigurationError, match="not this user's own folder"):
        Ledger(None, card.device, None)


def test_a_folder_that_cannot_be_made_names_the_setting(host, tmp_path):
    _, [card] = host("8GB")
    (tmp_path / "file").touch()
    with pytest.raises(ConfigurationError, match="Set gpu_ledger_dir"):
        Ledger(tmp_path / "file" / "ledger", card.device, None)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as two other users")
@pytest.mark.parametrize("mode", [0o1777, 0o2770, 0o770], ids=oct)
def test_two_users_share_an_administrators_folder_whatever_their_umask(spawn, mode):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        cards, shared = SimulatedCards(Path(name, "cards"), "8GB"), Path(name, "ledger")
        shared.mkdir()
        os.chown(shared, 0, 61000)
        shared.chmod(mode)

        def user(uid):
            return spawn(f"""
                [device] = discover({cards.setting!r}, lanes_named=False)
                os.setgroups([61000]), os.setgid({uid}), os.setuid({uid}), os.umask(0o077)
                waiter = Waiter([Ledger(Path({str(shared)!r}), device, None)], 6 * GIB, rank=0, label="u")
                while not (held := waiter.try_reserve()):
                    stay("waiting")
                stay(held[0].path.name)
            """)

        first = user(61001)
        assert said(first) == "0.entry"
        second = user(61002)
        assert said(second) == "waiting"
        first.communicate()
        assert second.communicate("\n")[0] == "0.entry\n"
