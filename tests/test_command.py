"""`sparsewire train` and `predict`. One worker runs in this process; more run as a user would start them."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from typer.testing import CliRunner

from sparsewire.cli import build_app
from sparsewire.recipes.options import Options
from sparsewire.recipes.schedule import Schedule
from sparsewire.training.metrics import read_metrics

FASHION = Path("/usr/share/datasets/fashion-mnist")
SMALL = ["--width", "32", "--layers", "1", "--context", "16", "--batch-size", "8"]
COMMAND = [sys.executable, "-m", "sparsewire"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    rng = random.Random(0)
    for name, count in (("a.txt", 1500), ("b.txt", 3000)):
        Path(name).write_text(" ".join(rng.choice(["sparse", "wire", "[/red]"]) for _ in range(count)))


def run(*arguments, code=0):
    result = CliRunner().invoke(build_app(), [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def weights(out):
    return Path(out, "model.safetensors").read_bytes()


def evaluation(out):
    return json.loads(Path(out, "sparsewire.json").read_text())["result"]["evaluation"]


def test_help_loads_nothing_heavy():
    script = """
import sys
from sparsewire.cli import build_app
for command in ([], ["train"], ["train", "text"], ["train", "images"], ["train", "a:b"], ["predict"]):
    build_app()([*command, "--help"], standalone_mode=False)
assert not {"torch", "numpy", "numba"} & set(sys.modules)
"""
    assert (
        "--density" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    )


def test_text_learns_and_predicts():
    output = run("train", "text", "a.txt", *SMALL, "--steps", 150, "--lr", 0.01, "--out", "out")
    assert evaluation("out")["loss"] < 0.4
    assert "Validation loss" in output and "[/red]" in output
    assert run("predict", "out", "wire spa", "\x1b[/r", "--length", 3, "--temperature", 0).split("\n\n") == [
        "wire sparse",
        "\\x1b[/red]\n",
    ]
    assert run("predict", "out", "--seed", 1) == run("predict", "out", "--seed", 1) != run("predict", "out")


def test_with_no_path_it_trains_on_the_standard_library():
    run("train", "text", *SMALL, "--steps", 30, "--out", "out")
    assert evaluation("out")["loss"] < 4


def test_the_default_folder_is_the_runs_own():
    command = ["train", "text", ".", *SMALL, "--steps", 3]
    run(*command)
    [first] = Path("runs").iterdir()
    saved = weights(first)
    assert "already complete" in run(*command)
    run(*command, "--lr", 0.1)
    Path("a.txt").write_text("other text")
    run(*command)
    assert len(list(Path("runs").iterdir())) == 3
    assert weights(first) == saved


def test_a_different_run_never_overwrites():
    command = ["train", "text", "a.txt", *SMALL, "--steps", 3, "--out", "out"]
    run(*command)

    def contents():
        return {file: file.read_bytes() for file in Path("out").rglob("*") if file.is_file()}

    before = contents()
    for change in (["--seed", 1], ["--lr", 0.1], ["--steps", 4], ["--heads", 2], ["--density", 0.5], ["b.txt"]):
        assert "holds a different run" in run(*command, *change, code=1)
    assert contents() == before
    Path("a.txt").write_bytes(b"\xef\xbb\xbf" + Path("a.txt").read_bytes() + b"\r\n")
    assert "already complete" in run(*command, "--timeout", 5)
    Path("out/sparsewire.json").unlink()
    assert "not from this run" in run(*command, code=1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--steps 2 --epochs 1", "not both"),
        ("--lr 0", "--lr"),
        ("--tracker spiral", "cosine"),
        ("--tracker cosine --power 2", "--power has no effect"),
        ("--steps 5 --warmup-steps 9", "--warmup-steps"),
        ("--normalization tight", "CLIP_L2_PER_LAYER"),
        ("--inequality wrap", "RELOCATE"),
        ("--density thin", "--density"),
        ("--density 7", "density"),
        ("--device toaster", "--device"),
        ("--device cuda:99", "no cuda:99 device"),
        ("--precision int3", "--precision"),
        ("--lora", "--model"),
        ("--width 30", "multiple"),
        ("--context 9000", "too few"),
    ],
)
def test_mistakes_get_one_line_and_do_not_block_the_folder(arguments, cause):
    [*_, line] = run("train", "text", "a.txt", "--out", "out", *arguments.split(), code=1).splitlines()
    assert line.startswith("Error: ") and cause in line
    assert not list(Path().glob("out/.*"))
    run("train", "text", "a.txt", "--out", "out", *SMALL, "--steps", 1)


@pytest.mark.parametrize(
    ("arguments", "rates"),
    [
        ("--tracker fixed --warmup-steps 3 --warmup-mode constant --warmup-begin-lr 0.1", [0.1, 0.1, 1, 1]),
        ("--tracker factor --decay-at 1 --factor 0.5 --final-lr 0.2", [1, 0.5, 0.25, 0.2]),
        ("--tracker multi-factor --decay-at 1 --decay-at 3", [1, 0.1, 0.1, 0.01]),
        ("--tracker linear --warmup-steps 1", [1, 0.75, 0.5, 0.25]),
        ("--tracker polynomial", [0.64, 0.36, 0.16, 0.04]),
        ("--tracker cosine --warmup-steps 2", [0.5, 1, 0.75, 0.25]),
        ("--tracker cyclical --decay-at 2", [0.5, 1, 0.5, 0]),
    ],
)
def test_tracker_options_set_the_rates(arguments, rates):
    run("train", "text", "a.txt", *SMALL, "--steps", 4, "--lr", 1, "--out", "out", *arguments.split())
    assert [record["lr"] for record in read_metrics(Path("out"))[0]] == pytest.approx(rates)


def test_a_schedule_keeps_its_length_when_the_workers_change():
    first, second = (Schedule(torch.optim.SGD([torch.zeros(1)]), Options(tracker="linear"), n) for n in (100, 50))
    second.load_state_dict(first.state_dict() | {"last_epoch": 70})
    assert second.get_last_lr() == [first.tracker[0](71)]


def test_data_and_update_options_take_effect():
    def records(*arguments):
        out = "-".join(arguments).strip("-")
        run("train", "text", "a.txt", "b.txt", *SMALL, "--batch-size", 100, "--epochs", 1, "--out", out, *arguments)
        return read_metrics(Path(out))[0]

    modes = ["stop-everyone", "relocate", "pass-null", "reset"]
    assert [records("--inequality", mode)[-1]["step"] for mode in modes] == [10, 16, 16, 22]
    assert records("--accumulate", "2")[-1]["step"] == 8
    choices = [("--seed", "0"), ("--normalization", "RenormalizeL2PerLayer"), ("--precision", "bf16")]
    assert len({records(*choice)[-1]["eval/loss"] for choice in choices}) == 3


def test_two_workers_stop_and_resume_bit_for_bit():
    command = [*COMMAND, "train", "text", "a.txt", "b.txt", *SMALL, "--workers", "2", "--steps", "400"]
    command += ["--density", "0.05", "--inequality", "reset"]
    subprocess.run([*command, "--out", "whole"], check=True, timeout=250)
    with subprocess.Popen([*command, "--out", "broken"], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(r["step"] > 50 for r in read_metrics(Path("broken")).get(0, ())):
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        assert "again to resume" in process.communicate(timeout=250)[1]
    assert process.returncode == 128 + signal.SIGTERM
    assert "has not finished" in run("predict", "broken", code=1)
    resumed = subprocess.run([*command, "--out", "broken"], check=True, capture_output=True, text=True, timeout=250)
    assert "Resuming from step" in resumed.stderr
    assert weights("broken") == weights("whole")
    assert sorted(os.listdir("broken")) == ["checkpoints", "metrics", "model.safetensors", "sparsewire.json"]


def test_hosts_of_a_torchrun_job_each_end_with_the_weights():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    command = [*COMMAND, "train", "text", "a.txt", *SMALL, "--epochs", "2", "--out"]
    hosts = [subprocess.Popen([*command, f"host{rank}"], env=os.environ | job | {"RANK": str(rank)}) for rank in (0, 1)]
    try:
        assert [host.wait(250) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert weights("host0") == weights("host1")
    assert read_metrics(Path("host1"))[1][-1]["workers"] == 2
    assert "already complete" in run(*command[len(COMMAND) :], "host1")  # One worker may take over from two.


def test_images_learn_and_predict():
    rng = np.random.default_rng(0)
    for number in range(40):
        pixels = rng.integers(0, 100, (20 + number, 30, 3), np.uint8)
        pixels[..., number % 2] += 150
        (folder := Path("photos", ["red", "green"][number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.PNG")
    assert "100.00% on 4 images" in run("train", "images", "photos", "--steps", 15, "--size", 70, "--out", "out")
    rows = [line.split("\t") for line in run("predict", "out", "photos/green", "photos/red/0.PNG").splitlines()]
    assert [label for _, label, _ in rows] == ["green"] * 20 + ["red"]
    assert "missing.png does not exist" in run("predict", "out", "missing.png", code=1)
    assert "cannot read the image a.txt" in run("predict", "out", "a.txt", code=1)
    assert "no sparsewire.json" in run("predict", "photos", code=1)
    Path("out/model.safetensors").write_bytes(b"damaged")
    assert "cannot load" in run("predict", "out", "photos", code=1)


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_predictions_agree_with_the_reported_accuracy():
    from sparsewire.recipes.idx import read_idx

    run("train", "images", FASHION, "--steps", 100, "--width", 8, "--out", "out")
    lines = run("predict", "out", FASHION / "t10k-images-idx3-ubyte.gz").splitlines()
    correct = [int(line.split("\t")[1]) for line in lines] == read_idx(FASHION / "t10k-labels-idx1-ubyte.gz")
    assert correct.mean() == pytest.approx(evaluation("out")["accuracy"], abs=0.001)
    assert correct.mean() > 0.7


RECIPE = """
import torch

def line(rank):
    model = torch.nn.Linear(1, 1, bias=False)
    return {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "data": [torch.ones(4, 1)],
        "loss": lambda model, x: (model(x) - 2 * (rank + 1)).square().mean(),
        "evaluate": lambda model: {"slope": model.weight.item()},
        "steps": 1,
    }

def broken():
    raise ValueError("my own mistake")

def incomplete():
    return {"model": None}
"""


def test_a_users_recipe():
    Path("my_recipes.py").write_text(RECIPE)
    subprocess.run(
        [*COMMAND, "train", "my_recipes:line", "--workers=2", "--steps=60", "--exact", "--out=two"], check=True
    )
    assert load_file("two/model.safetensors")["weight"].item() == pytest.approx(3, abs=0.01)
    assert "slope: 2.0000" in run("train", "my_recipes.py:line", "--lr", 0.5)
    assert "your own recipe" in run("predict", "two", code=1)
    for target, cause in [(":incomplete", "must return"), (":absent", "no function"), ("2:line", "No module")]:
        assert cause in run("train", f"my_recipes{target}", code=1)
    with pytest.raises(ValueError, match="my own mistake"):
        run("train", "my_recipes:broken")


@pytest.fixture
def tiny_gpt2():
    transformers = pytest.importorskip("transformers")
    import tokenizers

    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train(["a.txt"], vocab_size=280, special_tokens=["<end>"], show_progress=False)
    bpe.save("bpe.json")
    transformers.PreTrainedTokenizerFast(tokenizer_file="bpe.json", eos_token="<end>").save_pretrained("base")
    shape = {"n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=280, **shape)).save_pretrained("base")
    Path("data.jsonl").write_text(
        "".join(json.dumps({"body": "sparse wire " * (3 + n % 5)}) + "\n" for n in range(200))
    )
    return transformers


@pytest.mark.parametrize("lora", [False, True])
def test_fine_tuning_saves_what_from_pretrained_loads(tiny_gpt2, lora, monkeypatch):
    command = ["train", "text", "data.jsonl", "--field", "body", "--model", "base", "--steps", 40, "--lr", 0.01]
    command += ["--out", "out", *["--lora"] * lora]
    assert "a token" in run(*command)
    first = evaluation("out")
    assert "already complete" in run(*command)
    assert evaluation("out") == first
    assert "at most 32 tokens" in run(*command, "--context", 33, code=1)
    assert run("predict", "out", "wire sparse", "--length", 2, "--temperature", 0).startswith("wire sparse")
    if lora:
        [checkpoint] = Path("out/checkpoints").iterdir()
        assert b"lora_A" in checkpoint.read_bytes() and b"wte" not in checkpoint.read_bytes()
    else:
        assert "not from this run" in run(*command, "--out", "base", code=1)
    monkeypatch.chdir("out")
    tokens = tiny_gpt2.AutoTokenizer.from_pretrained(".")("sparse wire " * 4, return_tensors="pt").input_ids
    base, tuned = (tiny_gpt2.AutoModelForCausalLM.from_pretrained(path) for path in ("../base", "."))
    assert tuned(tokens, labels=tokens).loss < base(tokens, labels=tokens).loss - 0.3
