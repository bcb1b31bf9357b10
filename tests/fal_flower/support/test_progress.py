from types import SimpleNamespace

from fal_flower.support import progress


def test_without_a_terminal_a_long_task_says_its_time_left_now_and_then(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(progress, "time", clock)
    with progress.showing_tasks() as show:
        for seconds in range(0, 41, 10):
            clock.monotonic = lambda now=seconds: now
            show("PGD", seconds / 50)
    assert capsys.readouterr().err.splitlines() == ["PGD: 40%, 30 s left", "PGD: 80%, 10 s left"]
