"""AMD cards, on a stand-in for the amdsmi package that reports simulated cards."""

import os
import sys
from types import SimpleNamespace

import pytest

from celery_gpu.devices import amd, discover, env_for
from celery_gpu.errors import ConfigurationError, DeviceError
from celery_gpu.testing import SimulatedCards
from celery_gpu.units import GIB

UUIDS = ["GPU-aa00000000000001", "GPU-bb00000000000002", "GPU-cc00000000000003"]


class AmdSmiException(Exception):
    pass


@pytest.fixture
def smi(no_driver, tmp_path, monkeypatch):
    """Three cards, which ROCr numbers 1, 2 and 0."""
    cards = SimulatedCards(tmp_path / "amd", "8GB", "16GB", "24GB")

    def used(card, kind):
        try:
            return card.read().used
        except DeviceError:
            raise AmdSmiException("Error code:\n\t12 | AMDSMI_STATUS_IO") from None

    smi = SimpleNamespace(
        cards=cards,
        infos=[{"hsa_id": node, "hip_uuid": uuid} for node, uuid in zip((3, 4, 2), UUIDS, strict=True)],
        AmdSmiException=AmdSmiException,
        AmdSmiMemoryType=SimpleNamespace(VRAM=0),
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handles=lambda: list(cards),
        amdsmi_get_gpu_enumeration_info=lambda card: smi.infos[card.index],
        amdsmi_get_gpu_device_bdf=lambda card: f"0000:0{card.index}:00.0",
        amdsmi_get_gpu_asic_info=lambda card: {"market_name": "Instinct MI210"},
        amdsmi_get_gpu_memory_total=lambda card, kind: card.total,
        amdsmi_get_gpu_memory_usage=used,
        amdsmi_get_gpu_activity=lambda card: {"gfx_activity": 40 if card.used else "N/A"},
        amdsmi_get_gpu_process_list=lambda card: [
            {"pid": pid, "memory_usage": {"vram_mem": size}} for pid, size in card.by_pid.items()
        ],
    )
    monkeypatch.setitem(sys.modules, "amdsmi", smi)
    amd._CONTROL_DEVICE.touch()
    yield smi
    amd._library.cache_clear()
    amd._cards.cache_clear()


def find(setting="auto"):
    return discover(setting, lanes_named=True)


def pinning(env):
    return [env[f"{name}_VISIBLE_DEVICES"] for name in ("ROCR", "HIP", "CUDA")]


def test_a_card_is_found_read_and_pinned_by_uuid(smi):
    [device] = find("1")
    assert (device.vendor, device.name, device.default_budget) == ("amd", "Instinct MI210", 15.5 * GIB)
    assert (pinning(device.env), device.target_in_process()) == ([UUIDS[1], "0", "0"], "cuda:2")
    with smi.cards[1].allocate(GIB):
        reading = device.read()
    assert (reading.used, reading.free, reading.by_pid) == (GIB, 15 * GIB, {os.getpid(): GIB})
    assert (reading.computing, reading.utilization, device.read().utilization) == ({os.getpid()}, 40, None)


def test_a_process_pinned_to_several_cards_finds_them_in_that_order(smi, monkeypatch):
    env = env_for(find("1,0"))
    assert pinning(env) == [f"{UUIDS[1]},{UUIDS[0]}", "0,1", "0,1"]
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert [device.index for device in find()] == [1, 0]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, [2, 0, 1]),
        ({"ROCR": "0,GPU-BB"}, [2, 1]),
        ({"ROCR": "1,2", "HIP": "1"}, [1]),
        ({"HIP": "1, 7, 0", "CUDA": "2"}, [0]),
        ({"CUDA": "2"}, [1]),
        ({"HIP": "-1"}, [None]),
        ({"ROCR": ""}, [None]),
    ],
)
def test_rocrs_variable_applies_first_and_then_hips_or_cudas(smi, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
    assert [device.index for device in find()] == expected


def test_a_card_that_cannot_be_had_is_refused(smi, monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0")
    with pytest.raises(ConfigurationError, match="GPU 1, which ROCR_VISIBLE_DEVICES='0' hides"):
        find("1")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    with pytest.raises(ConfigurationError, match="HIP_VISIBLE_DEVICES='1' does not start with"):
        find()


@pytest.mark.parametrize("uuid", ["GPU-", "GPU-0000000000000000", UUIDS[0]])
def test_a_card_with_no_uuid_of_its_own_is_pinned_by_rocrs_number(smi, uuid):
    smi.infos[1]["hip_uuid"] = uuid
    [device] = find("1")
    assert (device.uuid, pinning(device.env)) == ("AMD-0000-01-00.0", ["2", "0", "0"])


def test_a_lost_card_raises_until_it_is_back(smi):
    [device] = find("0")
    smi.cards[0].fail()
    with pytest.raises(DeviceError, match=r"GPU 0 can't be read: Error code: 12 .*amd-smi list"):
        device.read()
    smi.cards[0].recover()
    assert device.read().free == 8 * GIB


def test_without_amdsmi_only_a_worker_that_asks_for_gpus_stops(smi, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "amdsmi", None)
    assert discover("auto", lanes_named=False) == []
    [device] = find()
    assert (device.label, pinning(device.env)) == ("CPU", ["", "", ""])
    assert "pip install amdsmi" in caplog.text
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    with pytest.raises(DeviceError, match=r"HIP_VISIBLE_DEVICES='0' asks for GPUs.*pip install amdsmi"):
        find()


def test_a_host_with_both_kinds_uses_nvidia_unless_told_otherwise(smi, cards):
    assert [find(setting)[0].vendor for setting in ("auto", " AMD")] == ["nvidia", "amd"]
