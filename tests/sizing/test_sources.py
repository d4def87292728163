import sys
from pathlib import Path

import pytest

from celery_gpu.sizing import Located, SizingError, estimate, locate
from celery_gpu.sizing.sources import Repository, parse_source
from celery_gpu.units import GIB, MIB

from ..tiny_gguf import write_tiny_gguf
from .files import LLAMA_8B, write_json, write_model, write_weights


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")


@pytest.mark.parametrize(
    ("text", "repository"),
    [
        (" acme/tiny ", Repository("acme/tiny")),
        ("gpt2", Repository("gpt2")),
        ("acme/tiny@v1.0:Q4_K_M", Repository("acme/tiny", "v1.0", "Q4_K_M")),
        ("acme/tiny:tiny.gguf", Repository("acme/tiny", choice="tiny.gguf")),
        ("hf://models/foo", Repository("models/foo")),
        ("hf://acme/tiny/sub/tiny.gguf", Repository("acme/tiny", choice="sub/tiny.gguf")),
        ("https://huggingface.co/acme/tiny/", Repository("acme/tiny")),
        ("https://huggingface.co/acme/tiny/tree/v2", Repository("acme/tiny", "v2")),
        ("hf.co/acme/tiny/resolve/main/a.gguf?download=true", Repository("acme/tiny", choice="a.gguf")),
    ],
)
def test_a_repository_is_read_as_people_write_it(text, repository):
    assert parse_source(text) == repository


@pytest.mark.parametrize(
    "text", ["models/foo", "weights", "./acme/tiny", "a/b/c", "llama.gguf", "x/y.pt", Path("acme/tiny")]
)
def test_a_path_is_required_even_where_it_is_missing(text):
    assert locate(text) == Located(Path(text).absolute(), present=False, required=True)
    with pytest.raises(SizingError, match="There is no file or folder"):
        estimate(text)


@pytest.mark.parametrize("text", ["", "  ", "s3://bucket/model", "hf://", None])
def test_text_that_names_neither_is_refused(text):
    with pytest.raises(SizingError, match="repository"):
        locate(text)


def test_a_name_that_could_be_either_is_never_settled_silently(cache, caplog):
    Path("mine").mkdir()
    with pytest.raises(SizingError, match=r"Write 'hf://mine/foo' or '\./mine/foo'"):
        locate("mine/foo")
    write_model(Path("mine/foo"))
    assert locate("mine/foo").required
    assert "Write './mine/foo' or 'hf://mine/foo'" in caplog.text
    assert not locate("finetuned").required
    assert "Write './finetuned'" in caplog.text


def test_only_the_weights_that_get_loaded_are_listed(tmp_path, monkeypatch):
    folder = write_model(tmp_path / "model", shards=2)
    write_weights(folder / "model.fp16.safetensors", 2)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert locate("~/model") == Located(folder, True, True, tuple(sorted(folder.glob("model-*"))))


def test_files_that_cannot_be_sized_are_still_located(tmp_path):
    (path := tmp_path / "voice.onnx").write_bytes(b"anything")
    assert locate(str(path)) == Located(path, True, True, (path,))
    assert locate(str(tmp_path)).weight_files == (path,)


def test_a_repository_is_present_once_all_its_weights_are_cached(cache, hub):
    absent = Located(None, present=False, required=False)
    assert locate("acme/tiny") == absent
    write_json((snapshot := cache("acme/tiny")) / "config.json", LLAMA_8B)
    assert locate("acme/tiny") == absent
    shards = tuple(sorted(write_model(snapshot, shards=2).glob("model-*")))
    assert locate("acme/tiny") == Located(snapshot, True, False, shards)
    assert locate(f"acme/tiny@{snapshot.name}").present
    assert locate("acme/tiny@other") == absent
    assert estimate("acme/tiny").weights == 1024
    shards[1].unlink()
    assert locate("acme/tiny") == absent
    assert hub.requests == 0


def test_only_headers_are_read_from_the_hub(cache, hub):
    folder = write_model(hub.root / "acme/big", LLAMA_8B, 16 * GIB, shards=4)
    write_json(cache("acme/big") / "config.json", LLAMA_8B)
    assert estimate("acme/big") == estimate(folder)
    assert hub.sent < MIB


def test_a_server_that_ignores_ranges_still_serves_small_headers(hub):
    hub.ranges = False
    assert estimate(write_model(hub.root / "acme/tiny")) == estimate("acme/tiny")


def test_one_of_a_repositorys_gguf_files_is_chosen_by_name(hub):
    (folder := hub.root / "acme/gguf").mkdir(parents=True)
    for layers, name in enumerate(["tiny-Q4_K", "tiny-Q4_K_M", "tiny-IQ4_K_M", "mmproj-Q4_K_M"], start=1):
        write_tiny_gguf(folder / f"{name}.gguf", layers=layers)
    assert estimate("acme/gguf:q4_k") == estimate(folder / "tiny-Q4_K.gguf")
    assert estimate("acme/gguf:Q4_K_M") == estimate(folder / "tiny-Q4_K_M.gguf")
    with pytest.raises(SizingError, match="holds 3 models"):
        estimate("acme/gguf")
    with pytest.raises(SizingError, match="no weights named 'Q8_0'"):
        estimate("acme/gguf:Q8_0")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (None, "neither a path here nor a repository"),
        ((403, "GatedRepo"), "is gated"),
        ((404, "RevisionNotFound"), "no branch, tag or commit"),
        ((500, ""), "can't be read from the Hugging Face Hub"),
    ],
)
def test_what_the_hub_refuses_is_explained(hub, error, message):
    hub.error = error
    with pytest.raises(SizingError, match=message):
        estimate("acme/unknown")


def test_a_missing_library_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub.constants", None)
    with pytest.raises(SizingError, match=r"pip install huggingface_hub"):
        estimate("acme/tiny")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "millions"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "embedding", 23),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "reranker", 23),
        ("google/flan-t5-small", "LLM", 77),
        ("microsoft/resnet-50", "image", 26),
        ("openai/whisper-tiny", "speech", 38),
    ],
)
def test_real_repositories_are_sized_without_a_download(cache, name, kind, millions):
    result = estimate(name)
    assert (result.kind, round(result.parameters / 1e6)) == (kind, millions)
    assert not locate(name).present
