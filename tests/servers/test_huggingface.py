import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from celery_gpu import ConfigurationError, huggingface
from celery_gpu.sizing import estimate

from ..sizing.files import write_model

pytestmark = pytest.mark.usefixtures("own_names")


def test_a_model_is_named_sized_and_imported_ahead_from_one_line(tmp_path):
    folder = write_model(tmp_path / "my bert", size=2**20)
    model = huggingface.pipeline("text-classification", folder, dtype="FP32", keep_alive="1m")
    assert (model.name, model.auto, model.keep_alive) == ("my-bert", True, 60)
    assert model.estimate() == estimate(folder, dtype="float32").total
    assert "transformers.pipelines" in model.traits.imports


def test_the_library_gets_the_device_the_revision_and_the_arguments(load, monkeypatch):
    library = SimpleNamespace(SentenceTransformer=lambda *args, **kwargs: (*args, kwargs))
    monkeypatch.setitem(sys.modules, "sentence_transformers", library)
    model = huggingface.sentence_transformer(" all-MiniLM-L6-v2", dtype="half", arguments={"truncate_dim": 8})
    given = {"device": "cpu", "revision": "main", "truncate_dim": 8, "model_kwargs": {"dtype": "float16"}}
    with load(model) as loaded:
        assert loaded == ("sentence-transformers/all-MiniLM-L6-v2", given)


def test_a_pipeline_on_several_cards_is_held_to_its_reservation_on_each(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(pipeline=lambda task, **kwargs: kwargs))
    with load(huggingface.pipeline("text-generation", "owner/name", gpus=2), "2GB", load.gpus) as given:
        assert (given["device_map"], given["model_kwargs"]) == ("auto", {"max_memory": {0: 2**31, 1: 2**31}})


def test_a_missing_library_names_the_extra(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    model = huggingface.pipeline("summarization", "owner/name")
    with pytest.raises(ConfigurationError, match=r"pip install torch transformers"), load(model):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [({"arguments": {"device": 0}}, "The worker chooses"), ({"dtype": "int8"}, "quantised repository")],
)
def test_what_would_break_the_estimate_is_refused(options, message):
    with pytest.raises(ConfigurationError, match=message):
        huggingface.pipeline("summarization", "owner/name", **options)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_real_pipeline_loads_and_answers(load):
    model = huggingface.pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2")
    assert 2**26 < model.estimate() < 2**30
    with load(model) as extract:
        assert len(extract("hello")[0][0]) == 384


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_example_streams_a_real_models_answer():
    command = [sys.executable, "-m", "examples.stream_llm", "What is the capital of France?"]
    assert "Paris" in subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])


@pytest.mark.slow
def test_a_quantised_model_is_not_read_without_its_device(tmp_path):
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    with pytest.raises(ConfigurationError, match="quantised model"):
        huggingface.pipeline("text-generation", tmp_path, name="small-floats").read()
