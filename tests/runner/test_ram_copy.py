"""A copy in RAM, as a runner restores it."""

import threading

import pytest

from celery_gpu.compat import pytorch
from celery_gpu.runner import ram_copy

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

    torch.save([torch.ones(500_001) for _ in range(3)], path := tmp_path / "copy")
    before = set(threading.enumerate())
    with path.open("rb") as file, ram_copy.restored(file.fileno()) as weights:
        [mapping] = set(threading.enumerate()) - before
        first, last = weights[0].add_(1), weights[2].add_(2)[::2]
        weights.clear()
    mapping.join()
    assert (first.unique().tolist(), last.unique().tolist()) == ([2], [3])
    assert torch.load(path)[0].unique().tolist() == [1]
