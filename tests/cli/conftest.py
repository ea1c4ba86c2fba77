import pytest

from tests import small_task


@pytest.fixture
def model_dir(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def create_flags(tmp_path, model_dir):
    (tmp_path / "small.gin").write_text(small_task.CONFIG)
    base_flags = "--gin_file=small.gin", f"--model_dir={model_dir}"
    return lambda *bindings: [*base_flags, *(f"--gin_bindings={binding}" for binding in bindings)]
