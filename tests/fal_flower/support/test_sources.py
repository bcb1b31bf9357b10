"""A library is a library wherever an installer has put it, and all other code is the user's."""

import importlib
import json
import sys
from pathlib import Path

import pytest

from fal_flower import plugins
from fal_flower.config.parse import load
from fal_flower.support.errors import InputError
from fal_flower.support.hashing import object_hash
from fal_flower.support.sources import source_hash

LIBRARY = "CALLS = []\n\ndef noted(value):\n    CALLS.append(value)\n    return value\n"
RULE = """
import own_settings
from shelved import noted

def rule():
    return lambda reports: noted([1 / len(reports)] * len(reports))
"""


@pytest.fixture(autouse=True)
def _on_the_path(monkeypatch):
    """As after `pip install --target .` and `pip install -e .`, beside the user's own files."""
    files = {
        "shelved/__init__.py": LIBRARY,
        "shelved-1.0.dist-info/RECORD": "shelved/__init__.py,,\n\n../../bin/shelved,,\n",
        "own-1.0.dist-info/RECORD": "own.pth,,\n",
        "own_rule.py": RULE,
        "own_settings.py": "WIDTH = 1",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for module in ("shelved", "own_rule", "own_settings"):
        sys.modules.pop(module, None)


def test_using_a_library_leaves_an_objects_hash():
    rule = importlib.import_module("own_rule").rule
    before = object_hash(rule)
    rule()([1])
    assert object_hash(rule) == before


@pytest.mark.parametrize(
    ("file", "counts"), [("shelved/__init__.py", False), ("own_settings.py", True)]
)
def test_a_plug_ins_hash_covers_only_the_users_files(file, counts):
    before = source_hash("own_rule")
    Path(file).write_text("WIDTH = 2")
    assert (source_hash("own_rule") != before) == counts


def test_only_the_users_plug_ins_are_copied_to_other_machines():
    config = load(None, {"strategy": "own_rule:rule", "aggregator": "shelved:noted"})
    plugins.copy_sources(config, Path("copies"))
    assert [path.name for path in Path("copies").iterdir()] == ["own_rule.py"]


def test_a_stored_run_whose_hash_covers_a_library_resumes_until_an_edit(train):
    folder = train(strategy="own_rule:rule", rounds=1)
    facts = json.loads((folder / "run.json").read_text())
    facts["sources"] = {"strategy": "a9f7681d2caab642"}  # as release 0.2.0 hashes these files
    (folder / "run.json").write_text(json.dumps(facts))
    train(strategy="own_rule:rule", rounds=2, out=folder)
    Path("own_settings.py").write_text("WIDTH = 2")
    with pytest.raises(InputError, match="has been edited"):
        train(strategy="own_rule:rule", rounds=3, out=folder)
