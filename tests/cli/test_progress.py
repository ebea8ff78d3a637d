import re
import time

from modelkiln.cli import progress
from modelkiln.common.progress import estimated


def wait_for(pattern, capsys):
    said, deadline = "", time.monotonic() + 30
    while not re.search(pattern, said):
        assert time.monotonic() < deadline, said
        time.sleep(0.05)
        said += capsys.readouterr().err


def test_a_long_step_says_in_a_log_how_much_is_left(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.05)
    with progress.ConsoleProgress().stage("Tracing") as advance, estimated(advance, 600) as counted:
        wait_for(r"Tracing: \d%, about \d+ min left\n", capsys)
        counted(3, 4)
        wait_for(r"Tracing: 75%, about \d+ s left\n", capsys)
