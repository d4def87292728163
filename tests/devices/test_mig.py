"""MIG instances and GPUs that share the host's RAM, through the real pynvml on the stand-in driver."""

import os
from types import SimpleNamespace

import psutil
import pytest

from celery_gpu.devices import cpu, cpu_beside, discover, env_for
from celery_gpu.errors import ConfigurationError, DeviceError
from celery_gpu.ledger import Ledger
from celery_gpu.testing import Card
from celery_gpu.units import GIB


def split(card, slot, profile, gpu_instance):
    (card.folder / "mig").write_text("yes")
    instance = Card.create(card.folder / str(slot), int(profile.split(".")[-1].removesuffix("gb")) * GIB)
    instance.describe(f"NVIDIA A100 MIG {profile}")
    (instance.folder / "uuid").write_text(uuid_of(instance))
    (instance.folder / "gpu_instance").write_text(str(gpu_instance))
    return instance


def uuid_of(instance):
    return instance.uuid.replace("GPU-", "MIG-")


@pytest.fixture
def instances(cards):
    cards[2].describe(compute_capability=(8, 0))
    return [split(cards[2], 0, "2g.10gb", 3), split(cards[2], 2, "1g.5gb", 9)]


def find(setting="auto"):
    return discover(setting, lanes_named=False)


def test_each_instance_is_a_device_with_its_own_memory_and_uuid(instances):
    *whole, first, second = find()
    assert [each.label for each in (*whole, first, second)] == ["GPU 0", "GPU 1", "GPU 2:0", "GPU 2:2"]
    assert second.uuid == second.env["CUDA_VISIBLE_DEVICES"] == uuid_of(instances[1])
    assert (second.default_budget, second.index, second.compute_capability) == (4.5 * GIB, 2, (8, 0))
    with instances[1].allocate(GIB):
        assert (first.read().free, second.read().free) == (10 * GIB, 4 * GIB)
        assert second.read().by_pid == {os.getpid(): GIB}


@pytest.mark.parametrize(
    ("variable", "setting", "expected"),
    [
        ("2", "auto", ["2:0", "2:2"]),
        ("{1}, {0:.12}", "auto", ["2:2", "2:0"]),
        ("{1}", "2", ["2:2"]),
        ("0,1,2", "GPU 2:2, 0", ["2:2", "0"]),
        ("0,1,2", "{0},2", ["2:0", "2:2"]),
    ],
)
def test_instances_are_chosen_by_card_number_or_uuid(instances, monkeypatch, variable, setting, expected):
    uuids = [uuid_of(each) for each in instances]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable.format(*uuids))
    assert [each.label for each in find(setting.format(*uuids))] == [f"GPU {each}" for each in expected]


def test_a_missing_instance_is_refused_with_those_that_exist(instances):
    with pytest.raises(ConfigurationError, match=r"'2:1', which matches no MIG instance.*2:0 \(MIG-"):
        find("2:1")


def test_a_split_card_with_no_instance_is_never_used_whole(cards):
    (cards[2].folder / "mig").write_text("yes")
    assert [each.label for each in find()] == ["GPU 0", "GPU 1"]
    with pytest.raises(DeviceError, match="no instance"):
        find("2")


def test_compute_instances_on_the_same_memory_share_one_budget(cards, tmp_path):
    shares = [split(cards[2], slot, "1c.3g.20gb", 1) for slot in (0, 1)]
    found = find("2")
    assert [each.env["CUDA_VISIBLE_DEVICES"] for each in found] == [uuid_of(each) for each in shares]
    first, second = (Ledger(tmp_path / "ledger", each, None) for each in found)
    held = first.reserve(12 * GIB, "a")
    assert second.reserve(12 * GIB, "b") is None
    held.release()


def test_one_process_gets_one_instance(instances, monkeypatch):
    first, second = find("2")
    with pytest.raises(ConfigurationError, match=r"can't use GPU 2:0 .* together"):
        env_for([first, second])
    assert first.target_in_process() == "cuda:0"
    with pytest.raises(ConfigurationError, match=f"CUDA_VISIBLE_DEVICES={second.uuid}"):
        second.target_in_process()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", env_for([second])["CUDA_VISIBLE_DEVICES"])
    assert second.target_in_process() == "cuda:0"


def test_a_gpu_without_memory_of_its_own_shares_ram_and_a_ledger_with_the_cpu(cards, tmp_path, monkeypatch):
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(total=100 * GIB, available=80 * GIB)
    )
    monkeypatch.setattr(cpu, "_limited_groups", list)
    (cards[0].folder / "error").write_text("3")
    [gpu] = find("0")
    assert (gpu.total, gpu.default_budget, gpu.target, gpu.unified) == (100 * GIB, 90 * GIB, "cuda:0", True)
    fallback = cpu_beside([gpu])
    assert (fallback.label, fallback.target) == ("CPU", "cpu")
    held = Ledger(tmp_path / "ledger", gpu, None).reserve(50 * GIB, "a")
    assert Ledger(tmp_path / "ledger", fallback, None).usage().room == (90 - 20 - 50) * GIB
    held.release()
    assert cpu_beside(find("1")) == find("cpu")[0]


def test_a_card_that_stops_reporting_memory_is_not_taken_for_a_unified_one(cards):
    [device] = find("0")
    (cards[0].folder / "error").write_text("3")
    with pytest.raises(DeviceError, match="stopped reporting"):
        device.read()
