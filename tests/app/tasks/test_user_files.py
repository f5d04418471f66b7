import json
import pickle
import sys

import pytest

from fedsieve.tasks.loading import find_task, forget_files, import_file
from fedsieve_common.errors import TaskError

TEXT = "import fedsieve\nclass Net: pass\nmine = fedsieve.Task(Net, lambda site: 'café')\n"


@pytest.fixture(autouse=True)
def forgetting():
    forget_files()
    path = list(sys.path)
    yield
    forget_files()
    assert sys.path == path


def test_a_file_saved_on_windows_loads_and_its_classes_pickle(tmp_path):
    (tmp_path / "job.py").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    task = find_task(f"{tmp_path}/job.py:mine", None)(None)
    assert task.data(0) == "café"
    assert task.model.__module__ == "job"
    assert pickle.loads(pickle.dumps(task.model)) is task.model


@pytest.mark.parametrize("name", ["json.py", "my task.v2.py"])
def test_an_awkward_name_loads_and_displaces_no_module(tmp_path, name):
    (tmp_path / name).write_text(TEXT)
    assert import_file(tmp_path / name).mine.data(0) == "café"
    forget_files()
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("job.py", "did you mean job.py:mine"),
        ("absent.py:task", "no task file at"),
        ("fashion_mnist", 'Did you mean "fashion-mnist"'),
        ("json", "add `task = fedsieve.Task"),
    ],
)
def test_a_task_that_is_not_found_gets_a_suggestion(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(TEXT)
    with pytest.raises(TaskError, match=message):
        find_task(source, None)
