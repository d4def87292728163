import asyncio
import base64
import datetime
import json
import subprocess
import sys

import numpy as np
import pytest
from celery import chord, group
from hypothesis import given, settings
from hypothesis.extra import numpy as strategies
from kombu.exceptions import DecodeError, EncodeError
from kombu.utils import json as typed_json
from PIL import Image

from celery_gpu import stream
from celery_gpu.compat.arrays import register_types

from ..support import Together, dead_letters, get

RANDOM = np.random.default_rng(0)


def same(one, other):
    described = [(type(each), each.dtype, each.shape, each.tobytes()) for each in (one, other)]
    return described[0] == described[1]


def carried(value):
    register_types()
    return typed_json.loads(typed_json.dumps(value))


def typed(kind, **fields):
    return {"__type__": f"celery_gpu.{kind}", "__value__": fields}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    strategies.arrays(
        strategies.scalar_dtypes() | strategies.unicode_string_dtypes() | strategies.array_dtypes(),
        strategies.array_shapes(min_dims=0, min_side=0, max_side=3),
    )
)
def test_any_array_keeps_its_dtype_shape_and_values(array):
    for each in (array, array.T, array[..., ::-2] if array.ndim else array):
        assert same(copy := carried(each), each) and copy.flags.writeable


@pytest.mark.parametrize(
    "scalar",
    [np.float32(0.1), np.float16("nan"), np.uint64(2**64 - 1), np.True_, np.datetime64("2027-01-08")],
)
def test_a_numpy_scalar_keeps_its_type(scalar):
    assert same(carried(scalar), scalar)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I", "I;16", "F"])
def test_an_image_keeps_its_mode_pixels_and_palette(mode):
    image = Image.fromarray(RANDOM.integers(0, 256, (5, 9, 3), "uint8"))
    image = (image.convert("L") if mode == "I;16" else image).convert(mode)
    assert carried(image) == image


def test_an_opened_file_keeps_its_orientation_and_transparency(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (4, 2), (1, 2, 3)).save(tmp_path / "a.png", exif=exif, transparency=(1, 2, 3))
    with Image.open(tmp_path / "a.png") as opened:
        copy = carried(opened)
    assert copy.getexif()[0x0112] == 6 and copy.convert("RGBA").getpixel((0, 0)) == (1, 2, 3, 0)


def test_a_type_that_the_app_registers_later_wins(monkeypatch):
    register_types()
    monkeypatch.setattr(typed_json, "_encoders", dict(typed_json._encoders))
    typed_json.register_type(np.ndarray, None, np.ndarray.tolist)
    assert typed_json.dumps(np.arange(2)) == "[0, 1]"


def test_a_sender_imports_no_library_until_one_of_its_values_arrives():
    code = (
        "import sys, tests.apps.media; from kombu.utils.json import dumps, loads; dumps(b'x')\n"
        "print(*{'numpy', 'torch', 'PIL'} & set(sys.modules), end='')\n"
        "sys.modules['PIL.Image'] = None; loads(sys.argv[1])"
    )
    command = [sys.executable, "-c", code, json.dumps(typed("image", mode="L", size=[0, 0], data=""))]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "" and "pip install pillow" in done.stderr


def test_arguments_keep_their_dtype_and_results_do_if_asked(media):
    tasks, array = media.tasks, np.arange(6, dtype="float16").reshape(2, 3)
    assert same(get(tasks.echo.delay(value={"in": [array]}))["in"][0], array)
    assert same(get(tasks.double.delay(np.float32(1.5))), np.float32(3))
    assert same(get(tasks.double.delay(array, retry=True)), 2 * array)
    assert same(tasks.double.apply([array.copy()]).get(), 2 * array)
    assert get(tasks.listed.delay([array, np.int8(3)])) == [array.tolist(), 3]
    assert all(map(same, stream(tasks.rows.delay(array), timeout=60), array))


def test_a_3_mb_image_takes_about_4_in_the_backend(media):
    pixels = RANDOM.integers(0, 256, (1000, 1000, 3), "uint8")
    result = media.tasks.double.apply_async([pixels])
    assert same(get(result), pixels * 2)
    stored = json.loads(media.app.backend.get(media.app.backend.get_key_for_task(result.id)))
    assert len(json.dumps(stored["result"])) < 4_001_000


@pytest.mark.slow
def test_submit_prints_all_of_an_array(media):
    given = typed_json.dumps(np.arange(2000))
    assert json.loads(media.celery("gpu", "submit", "media.echo", given, "--wait").stdout) == list(
        range(2000)
    )


def test_images_and_pydantic_models_are_results_without_asking(media):
    image, day = Image.new("RGBA", (3, 2), "red"), datetime.date(2027, 1, 8)
    assert get(media.tasks.listed.delay(image)) == image
    assert get(media.tasks.caption.delay(day)) == {"text": "a cat", "extra": "2027-01-08"}
    assert same(get(media.tasks.caption.delay(np.ones(2)))["extra"], np.ones(2))


def test_arrays_pass_through_chains_chords_and_ordinary_tasks(media):
    tasks, array = media.tasks, np.arange(3, dtype="int16")
    assert same(get((tasks.double.s(array) | tasks.ordinary.s() | tasks.double.s()).delay()), 4 * array)
    assert same(get((tasks.echo.s(0) | tasks.double.si(array)).delay()), 2 * array)
    both = get(chord([tasks.echo.s(array), tasks.double.s(array)], tasks.echo.s()).delay())
    assert same(np.stack(both), np.stack([array, 2 * array]))
    assert all(map(same, get(group(tasks.echo.s(array), tasks.echo.s(-array)).delay()), [array, -array]))
    assert same(asyncio.run(asyncio.wait_for(tasks.echo.delay(array), 60)), array)
    assert same(get(media.app.send_task("media.echo", [array], queue="batch")), array)


def test_items_share_a_batch_only_if_their_other_arrays_are_equal_throughout(media):
    zeros = np.zeros(5000, "float32")
    (other := zeros.copy())[2500] = 7  # which its repr leaves out
    pairs = [(zeros + 1, zeros), (zeros + 2, zeros), (zeros + 3, other)]
    wanted = [row + by for row, by in pairs]
    together = Together(media, [media.tasks.shift.s(*pair) for pair in pairs])
    assert all(map(same, together.values, wanted)) and together.batches == [2, 1]
    assert all(map(same, get(media.tasks.shift.starmap(pairs).delay()), wanted))


@pytest.mark.parametrize(
    ("value", "cause"),
    [(np.array([{}, 1]), "array of Python objects"), (np.ma.masked_equal([1, 2], 1), "lose its mask")],
)
def test_an_array_that_cannot_travel_whole_is_refused_at_the_sender(media, value, cause):
    with pytest.raises(EncodeError, match=cause):
        media.tasks.echo.delay(value)


def test_a_result_that_cannot_travel_fails_its_task(media):
    with pytest.raises(EncodeError, match="array of Python objects"):
        get(media.tasks.objects.delay())


def test_a_malformed_value_fails_only_its_own_task(media):
    eight = base64.b64encode(bytes(8)).decode()
    bad = [
        typed("array", dtype="|O", shape=[1], data=eight),
        typed("array", dtype="<f4", shape=[3], data=eight),
        typed("tensor", dtype="float32", shape=[3], data=eight),
        typed("tensor", dtype="load", shape=[8], data=eight),
        typed("image", mode="L", size=[10**5, 10**5], data=eight),
    ]
    results = [media.tasks.echo.delay(each) for each in bad]
    assert get(media.tasks.echo.delay(1)) == 1
    assert [type(get(each, propagate=False)) for each in results] == [DecodeError] * len(bad)
    assert "8 bytes are not a tensor" in str(dead_letters(media, len(bad)))


def test_a_tensor_arrives_as_an_array_where_pytorch_is_missing(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    array = np.arange(4, dtype="float16").reshape(2, 2)
    data = base64.b64encode(array).decode()
    assert same(carried(typed("tensor", dtype="float16", shape=[2, 2], data=data)), array)


@pytest.mark.slow
def test_tensors_travel_and_the_worker_itself_never_imports_pytorch(media):
    import torch

    tasks, grid = media.tasks, torch.arange(6.0).reshape(2, 3)
    tensors = [
        grid.T, grid[:, 1], grid.bfloat16(), grid > 2, grid[:0], torch.tensor(3), torch.nn.Parameter(grid),
        (grid * 1j).conj(), grid[:1, :1].expand(2, 2),
    ]  # fmt: skip
    for sent, back in zip(tensors, get(tasks.echo.delay(tensors)), strict=True):
        assert (type(back), back.dtype) == (torch.Tensor, sent.dtype) and torch.equal(back, sent)
    assert torch.equal(get(tasks.double.delay(grid, retry=True)), 2 * grid)
    assert torch.equal(get(media.app.send_task("media.echo", [grid], queue="batch")), grid)
    assert get(tasks.listed.delay(grid)) == grid.tolist()
    with pytest.raises(EncodeError, match="dense tensor"):
        tasks.echo.delay(grid.to_sparse())
    [answer] = media.app.control.broadcast("media_has_torch", reply=True, limit=1, timeout=30)
    assert list(answer.values()) == [False]
