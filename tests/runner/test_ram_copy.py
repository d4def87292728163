"""A copy in RAM, as a runner restores it."""

import subprocess
import sys
import threading

import pytest

from celery_gpu.compat import pytorch
from celery_gpu.runner import ram_copy, torch_settings

pytestmark = pytest.mark.slow


def test_each_tensor_counts_as_a_holder_of_its_storage():
    import torch

    storage = torch.UntypedStorage(8)
    unused = pytorch.holders(storage)
    tensor = torch.empty(0).set_(storage)
    assert pytorch.holders(storage) == unused + 1
    del tensor
    assert pytorch.holders(storage) == unused


def test_weights_that_stay_in_ram_keep_their_changes_when_their_neighbours_are_unmapped(tmp_path):
    import torch

    with (path := tmp_path / "copy").open("wb") as file:
        ram_copy._save([torch.ones(500_001) for _ in range(3)], file)
    before = set(threading.enumerate())
    with path.open("rb") as file, ram_copy.restored(file.fileno()) as weights:
        [mapping] = set(threading.enumerate()) - before
        first, last = weights[0].add_(1), weights[2].add_(2)[::2]
        weights.clear()
    mapping.join()
    assert (first.unique().tolist(), last.unique().tolist()) == ([2], [3])
    assert torch.load(path, weights_only=False)[0][0].unique().tolist() == [1]


def doubled(module, given):
    return 2 * given[0]


def test_a_new_hook_does_not_replace_one_that_came_with_the_copy(tmp_path, monkeypatch):
    import torch

    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
    (network := torch.nn.Identity()).register_forward_pre_hook(doubled)
    with (path := tmp_path / "copy").open("wb") as file:
        ram_copy._save(network, file)
    torch.utils.hooks.RemovableHandle.next_id = 0  # as in a new runner
    with path.open("rb") as file, ram_copy.restored(file.fileno()) as copy:
        copy.register_forward_pre_hook(doubled).remove()
    assert copy(torch.ones(1)).item() == 2


def test_pytorch_starts_with_the_settings_that_are_assumed_before_its_import():
    script = f"""
import {torch_settings.__name__} as settings
before = settings.current()
import torch
assert not settings.changed_since(before), settings.changed_since(before)
torch.backends.cuda.enable_flash_sdp(False)
print(settings.changed_since(before))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True) == "choice of attention kernels\n"
    )
