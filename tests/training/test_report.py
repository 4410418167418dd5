import subprocess
import sys

import pytest
from typer.testing import CliRunner

from sparsewire.cli import build_app
from sparsewire.training.metrics import MetricsWriter, read_metrics
from tests.training.jobs import train

pytest.importorskip("matplotlib")


def report(*arguments):
    return CliRunner().invoke(build_app(), ["report", *map(str, arguments)], env={"COLUMNS": "200"})


def test_one_run_gets_a_table_and_a_picture(tmp_path):
    _, result = train(tmp_path)
    outcome = report(tmp_path)
    assert outcome.exit_code == 0
    assert f"{result.loss:.4f}" in outcome.output
    assert f"Evaluation at step 30: loss {result.evaluation['loss']:.4f}" in outcome.output
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_runs_are_compared_under_their_own_names_whatever_those_are(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["_[bold]$\\frac$", "<b>:smile:"]
    for name in names:
        for rank in range(2):
            writer = MetricsWriter(tmp_path / name, rank, tensorboard=False, first_step=1)
            for step in range(1, 900):
                loss = float("nan") if step == 899 else 1 / step
                writer.write({"step": step, "steps": step, "loss": loss, "bytes_sent": 1000, "dense_bytes": 250_000})
    outcome = report(*names, "-o", "new/both.svg")
    assert outcome.exit_code == 0
    assert all(name in outcome.output for name in names) and outcome.output.count("250x") == 4
    picture = (tmp_path / "new/both.svg").read_text()
    assert names[0] in picture and "&lt;b&gt;:smile:" in picture


def test_torn_foreign_and_repeated_lines_are_dropped(tmp_path):
    (tmp_path / "metrics").mkdir()
    lines = b'\xef\xbb\xbf{"step": 1}\r\n{"step": 2}\n[]\n\xff\n{"step": 3}\n{"step": 2, "loss": "x"}\n{"step": 3, "lo'
    (tmp_path / "metrics/rank10.jsonl").write_bytes(lines)
    MetricsWriter(tmp_path, 10, tensorboard=False, first_step=3).write({"step": 3})
    assert read_metrics(tmp_path) == {10: [{"step": 1}, {"step": 2, "loss": None}, {"step": 3}]}


def test_mistakes_are_named(tmp_path):
    outcome = report(tmp_path)
    assert outcome.exit_code == 1 and "holds no records" in outcome.output
    MetricsWriter(tmp_path, 0, tensorboard=False, first_step=1).write({"step": 1})
    outcome = report(tmp_path, "-o", tmp_path / "picture.docx")
    assert outcome.exit_code == 1 and "'docx' is not supported" in outcome.output


def test_reporting_needs_no_torch():
    check = "import sys, sparsewire.training.report; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], timeout=120).returncode == 0
