"""What the user is told when the engine dies."""

from pathlib import Path

import pytest

from fal_flower.launch.engine_handle import EngineHandle
from fal_flower.launch.placement import Placement
from fal_flower.support.errors import EngineError

ENGINE = """
import json, os, sys

events = json.loads(sys.stdin.readline())["events"]
print("a line from the start-up", flush=True)
os.write(events, json.dumps([{kind!r}, "folder"]).encode() + b"\\n")
os._exit(3)
"""


@pytest.mark.parametrize(
    ("kind", "ending"), [("note", "code 3: a line from the start-up"), ("opened", "code 3")]
)
def test_the_start_up_is_quoted_only_if_no_run_began(kind, ending, monkeypatch):
    Path("dying_engine.py").write_text(ENGINE.format(kind=kind))
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    engine = EngineHandle([], Placement(engine="inline"), "dying_engine")
    try:
        with pytest.raises(EngineError, match=f"{ending}$"):
            engine.run(0, lambda event: None)
    finally:
        engine.close()
