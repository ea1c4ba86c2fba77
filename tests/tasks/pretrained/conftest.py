"""These tests download models, and need the extra `hub`: `make test-hub`."""

import importlib.util
import json
import pathlib

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("keras_hub") else ["test_*.py"]


@pytest.fixture(scope="session")
def create_shallow_preset(tmp_path_factory):
    """A hub's model with its own tokenizer and weights, but only its first layer."""

    def create_preset(repository, **config_changes):
        from huggingface_hub import hf_hub_download, snapshot_download

        directory = tmp_path_factory.mktemp("preset")
        names = ["model.safetensors", "tokenizer*.json", "vocab.*", "merges.txt"]
        for path in pathlib.Path(snapshot_download(repository, allow_patterns=names)).iterdir():
            if path.name != "config.json":
                (directory / path.name).symlink_to(path)
        config = json.loads(pathlib.Path(hf_hub_download(repository, "config.json")).read_text())
        (directory / "config.json").write_text(json.dumps(config | config_changes))
        return str(directory)

    return create_preset


@pytest.fixture(scope="session", name="smollm2")
def create_smollm2_preset(create_shallow_preset):
    return create_shallow_preset("HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=1)


@pytest.fixture(scope="session", name="distilgpt2")
def create_distilgpt2_preset(create_shallow_preset):
    changes = {"n_layer": 1, "resid_pdrop": 0.0}
    return create_shallow_preset("distilbert/distilgpt2", **changes)


@pytest.fixture(scope="session", name="distilbert")
def create_distilbert_preset(create_shallow_preset):
    return create_shallow_preset("distilbert/distilbert-base-uncased", n_layers=1)
