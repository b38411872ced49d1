"""`farspan doctor` passes on a sound machine, and gives a cause and a remedy on others."""

import re

import pytest
import torch

from farspan import _doctor
from processes import FARSPAN, run


def verdicts(output):
    found = re.findall(r"^(ok|FAILED) +(\S+)", output, re.MULTILINE)
    return {name: verdict for verdict, name in found}


def test_this_machine_can_train():
    output = run([*FARSPAN, "doctor"], environment={"RANK": 1, "WORLD_SIZE": 4})
    assert set(verdicts(output).values()) == {"ok"}
    assert {"PyTorch", "libraries", "CPU", "training", "ranks", "bf16"} <= set(verdicts(output))
    assert output.endswith("This machine can train.\n")


def test_every_failure_is_shown_with_its_remedy(tmp_path):
    (tmp_path / "jinja2.py").write_text("raise ImportError('half installed')")
    (tmp_path / "sitecustomize.py").write_text("import os\nos.getenv('RANK') == '1' and os.abort()")
    output = run([*FARSPAN, "doctor"], 1, {"PYTHONPATH": tmp_path})
    assert re.search(r"FAILED +libraries +jinja2 .*half installed.*pip install", output)
    assert re.search(r"FAILED +ranks .*rank 1.*127.0.0.1", output)
    assert verdicts(output)["training"] == "ok"
    assert output.endswith("These checks failed: libraries, ranks, bf16.\n")


@pytest.mark.parametrize(
    ("cuda", "remedy"), [(None, "for CPUs only; install one"), ("13.0", "update the driver")]
)
def test_a_driver_that_pytorch_cannot_use_is_a_failure(monkeypatch, tmp_path, cuda, remedy):
    monkeypatch.setattr(_doctor, "_DRIVER", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(_doctor._CheckError, match=remedy):
        _doctor._no_gpu()


@pytest.mark.parametrize("wrong", [1.001, float("nan")])
def test_a_run_that_differs_is_a_failure(monkeypatch, tmp_path, wrong):
    results = iter([[2.0, 1.0], [2.0, wrong]])
    monkeypatch.setattr(_doctor._Runs, "_train", lambda *_: next(results))
    runs = _doctor._Runs(tmp_path)
    runs.reference()
    with pytest.raises(_doctor._CheckError, match="do not train with these flags"):
        runs.compare("--nproc 2", 1e-4, "")
