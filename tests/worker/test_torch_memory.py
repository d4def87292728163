"""Trimming PyTorch's allocator. This is a stand-in for it; `make test-gpu` has the real one."""

import sys
from types import SimpleNamespace

import pytest

from celery_gpu.core.torch_memory import Memory, torch_memory
from celery_gpu.units import GIB


@pytest.mark.parametrize(("room", "held"), [(4, 3), (21, 22), (float("inf"), 22)])
def test_the_cache_is_given_back_only_when_it_is_well_over_its_room(monkeypatch, room, held):
    reserved, allocated = {"current": 22 * GIB}, {"current": 3 * GIB, "peak": 20 * GIB}
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        memory_stats_as_nested_dict=lambda: {
            "reserved_bytes": {"all": reserved},
            "allocated_bytes": {"all": allocated},
        },
        reset_peak_memory_stats=lambda: allocated.update(peak=allocated["current"]),
        empty_cache=lambda: reserved.update(current=allocated["current"]),
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    assert torch_memory(room * GIB) == Memory(held * GIB, 20 * GIB, 3 * GIB)
    assert torch_memory(room * GIB).peak == 3 * GIB
