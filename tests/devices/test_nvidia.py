"""Discovery and readings through the real pynvml, on the stand-in driver."""

import os
import pickle
import subprocess
import sys

import pytest

from celery_gpu.devices import Reading, discover, env_for, nvidia
from celery_gpu.errors import ConfigurationError, DeviceError
from celery_gpu.units import GIB, MIB


def labels(setting="auto", lanes_named=True):
    return [device.label for device in discover(setting, lanes_named=lanes_named)]


def gpus(*indexes):
    return [f"GPU {index}" for index in indexes]


def test_every_card_is_found_with_its_budget_and_pinned_by_uuid(cards, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "false")
    found = discover("auto", lanes_named=False)
    assert [device.uuid for device in found] == [card.uuid for card in cards]
    device = pickle.loads(pickle.dumps(found[1]))
    assert (device.total, device.default_budget, device.context) == (16 * GIB, 15.5 * GIB, 512 * MIB)
    assert (device.name, device.target, device.is_gpu) == ("Stand-in GPU", "cuda:0", True)
    assert device.env == {
        "CUDA_VISIBLE_DEVICES": cards[1].uuid,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "false",
    }


def test_hopper_and_later_cards_reserve_a_larger_context(cards):
    cards[1].describe(compute_capability=(9, 0))
    assert [each.context for each in discover("auto", lanes_named=False)[:2]] == [512 * MIB, 768 * MIB]


@pytest.mark.parametrize("vendor", ["nvidia", "simulated"])
def test_a_card_tells_its_vendor_index_name_and_compute_capability(cards, vendor):
    cards[1].describe("NVIDIA A100", (8, 0))
    first, second, _ = discover("auto" if vendor == "nvidia" else cards.setting, lanes_named=False)
    assert (second.vendor, second.index, second.name) == (vendor, 1, "NVIDIA A100")
    assert (first.compute_capability, second.compute_capability) == (None, (8, 0))


def test_several_cards_of_one_vendor_are_pinned_in_the_order_given(cards):
    found = discover("2,0", lanes_named=False)
    assert env_for(found) == {**found[0].env, "CUDA_VISIBLE_DEVICES": f"{cards[2].uuid},{cards[0].uuid}"}
    with pytest.raises(ConfigurationError, match="one vendor, but was given cpu and nvidia"):
        env_for([*found, *discover("cpu", lanes_named=False)])


def test_a_new_process_finds_the_driver_and_importing_devices_does_not(cards):
    script = (
        "import sys; from celery_gpu.devices import discover; assert 'pynvml' not in sys.modules;"
        "print(len(discover('auto', lanes_named=False)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3\n"


@pytest.mark.parametrize(("old", "used"), [("", GIB), ("yes", GIB + 300 * MIB)])
def test_the_drivers_reserve_is_not_free_and_only_an_old_driver_counts_it_as_used(cards, old, used):
    (cards.folder / "old").write_text(old)
    (cards[0].folder / "reserved").write_text(str(300 * MIB))
    with cards[0].allocate(GIB):
        reading = discover("0", lanes_named=False)[0].read()
    assert reading == Reading(used=used, free=7 * GIB - 300 * MIB, by_pid={os.getpid(): GIB})


@pytest.mark.parametrize("switch", ["hide_processes", "no_figures"])
def test_per_process_figures_are_optional(cards, switch):
    (cards[0].folder / switch).write_text("yes")
    with cards[0].allocate(GIB):
        assert discover("0", lanes_named=False)[0].read() == Reading(used=GIB, free=7 * GIB)


def test_a_lost_card_raises_until_it_is_back(cards):
    [device] = discover("1", lanes_named=False)
    cards[1].fail()
    with pytest.raises(DeviceError, match=r"GPU 1 can't be read: GPU is lost.*Reboot"):
        device.read()
    cards[1].recover()
    assert device.read().free == 16 * GIB


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("2,0", [2, 0]),
        (" 1 , 2 ", [1, 2]),
        ("1,", [1]),
        ("0,2,-1,1", [0, 2]),
        ("1,7,0", [1]),
        ("1gpu,2", [1, 2]),
        ("{1}", [1]),
        ("{2:.12},{0:.12}", [2, 0]),
        ("{2},GPU-,{0}", [2]),
        ("0,{1}", [0]),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(cards, monkeypatch, variable, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable.format(*(card.uuid for card in cards)))
    assert labels() == gpus(*expected)


@pytest.mark.parametrize(
    ("variable", "cause"),
    [("7", "sees none"), ("all", "sees none"), ("GPU-", "sees none"), ("0,0", "twice"), ("MIG-1", "MIG")],
)
def test_a_variable_that_asks_for_gpus_but_names_none_stops_the_worker(cards, monkeypatch, variable, cause):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    with pytest.raises(ConfigurationError, match=f"CUDA_VISIBLE_DEVICES='{variable}'.*{cause}"):
        labels()


@pytest.mark.parametrize("variable", ["", "-1", " ", "NoDevFiles"])
def test_hiding_every_gpu_is_deliberate_even_with_a_broken_driver(cards, monkeypatch, variable):
    (cards.folder / "init_error").write_text("18")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert (labels(lanes_named=True), labels(lanes_named=False)) == (["CPU"], [])
    with pytest.raises(ConfigurationError, match="hides every GPU"):
        labels("0")


def test_indexes_of_unlike_cards_follow_cudas_order(cards, monkeypatch):
    (cards[2].folder / "name").write_text("Faster GPU")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(ConfigurationError, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        labels()
    (cards.folder / "fastest").write_text("3")
    assert labels() == gpus(2, 0)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert labels() == gpus(0, 1)


def test_a_direct_call_is_given_the_number_that_cuda_uses_in_this_process(cards, monkeypatch):
    [device] = discover("1", lanes_named=False)
    assert device.target_in_process() == "cuda:1"
    (cards[2].folder / "name").write_text("Faster GPU")
    (cards.folder / "fastest").write_text("3")
    assert device.target_in_process() == "cuda:2"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", cards[1].uuid)
    assert device.target_in_process() == "cuda:0"


@pytest.mark.parametrize(
    "setting", ["2,0", " 2 , 0,", "2 0", "[2, 0]", "cuda:2,CUDA:0", "GPU 2, gpu0", "2,0,2", "{2},{0:.13}"]
)
def test_gpu_devices_is_read_as_people_type_it(cards, setting):
    text = setting.format(*(card.uuid for card in cards))
    assert labels(text) == labels(text.upper()) == labels(text.replace("GPU-", "")) == gpus(2, 0)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("5", r"matches no GPU. Choose from 0 \(GPU-"),
        ("1", "hides"),
        ("cpu,0", "Give 'auto'"),
        ("0-2", "commas"),
    ],
)
def test_a_card_that_cannot_be_had_is_refused(cards, monkeypatch, setting, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2")
    with pytest.raises(ConfigurationError, match=message):
        labels(setting)


def test_a_failing_card_stops_the_worker_unless_it_is_left_out(cards):
    (cards[1].folder / "handle_error").write_text("15")
    with pytest.raises(DeviceError, match=r"GPU 1.*--gpu-devices"):
        labels()
    assert labels("0,2") == gpus(0, 2)


def test_a_card_without_permission_is_left_out_of_cudas_numbering(cards, monkeypatch):
    (cards[0].folder / "handle_error").write_text("4")
    assert labels() == gpus(1, 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert labels() == gpus(1)


@pytest.mark.parametrize(("code", "fix"), [(9, "modprobe"), (18, "reboot"), (999, "nvidia-smi")])
def test_a_failing_driver_stops_the_worker_unless_it_asks_for_the_cpu(cards, code, fix):
    (cards.folder / "init_error").write_text(str(code))
    with pytest.raises(DeviceError, match=f"installed but does not start.*{fix}"):
        labels(lanes_named=False)
    assert labels(" CPU ", lanes_named=False) == ["CPU"]


def test_a_driver_that_lists_no_card_stops_the_worker(cards):
    (cards[0].folder / "total").unlink()
    with pytest.raises(DeviceError, match="lists no GPU"):
        labels()


@pytest.mark.parametrize("variable", ["", "void", "none"])
def test_with_no_driver_only_a_worker_that_names_lanes_gets_the_cpu(no_driver, monkeypatch, variable):
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", variable)
    assert (labels("Auto", lanes_named=True), labels("auto", lanes_named=False)) == (["CPU"], [])


@pytest.mark.parametrize(
    ("setting", "env", "asker"),
    [
        ("0", {}, "gpu_devices='0'"),
        ("auto", {"CUDA_VISIBLE_DEVICES": "0"}, "CUDA_VISIBLE_DEVICES='0'"),
        ("auto", {"NVIDIA_VISIBLE_DEVICES": "all"}, "NVIDIA_VISIBLE_DEVICES='all'"),
    ],
)
def test_with_no_driver_asking_for_gpus_stops_the_worker(no_driver, monkeypatch, setting, env, asker):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(DeviceError, match=f"{asker} asks for GPUs.*--gpu-devices cpu"):
        labels(setting)


def test_a_card_without_the_drivers_library_stops_the_worker(no_driver):
    nvidia._CONTROL_DEVICE.touch()
    with pytest.raises(DeviceError, match="NVIDIA_DRIVER_CAPABILITIES"):
        labels()


def test_exclusive_process_mode_is_seen_unless_mps_shares_the_card(cards, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    cards[1].set_exclusive_process()
    assert [each.one_process for each in discover("0,1", lanes_named=False)] == [False, True]
    (tmp_path / "control").touch()
    assert not discover("1", lanes_named=False)[0].one_process
