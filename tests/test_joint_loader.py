import json
import random
import subprocess
import sys
import threading
import time
from collections import UserDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from sparsewire.data import InequalityHandling, JointLoader
from sparsewire.packing import pack, unpack

GOLDEN = Path(__file__).parents[2] / "shared/reference/joint_iterator.json"
golden = json.loads(GOLDEN.read_text()) if GOLDEN.exists() else {"cases": [], "dl4j_tests": []}
every_mode = pytest.mark.parametrize("mode", InequalityHandling)


def labelled(*lengths):
    return [[[source, batch] for batch in range(length)] for source, length in enumerate(lengths)]


class Unsized:
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def readers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("sparsewire-source")]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def plain(batches):
    return [batch if batch is None else batch.tolist() for batch in batches]


@pytest.mark.parametrize("case", golden["cases"], ids=lambda case: f"{case['mode']}{case['lengths']}")
def test_golden_orders_on_every_pass(case):
    sources = labelled(*case["lengths"])
    if case["mode"] == "RESET" and 0 in case["lengths"]:
        with pytest.raises(ValueError, match="empty"):
            JointLoader(sources, "RESET")
        with pytest.raises(ValueError, match="empty"):
            list(JointLoader([Unsized(source.copy) for source in sources], "RESET"))
        return
    loader = JointLoader(sources, case["mode"])
    assert len(loader) == len(case["whole_rounds"])
    assert list(loader) == case["whole_rounds"]
    next(iter(loader), None)
    assert list(loader) == case["whole_rounds"]
    unsized = JointLoader([Unsized(source.copy) for source in sources], case["mode"], buffer_size=1)
    assert list(unsized) == case["whole_rounds"]


@pytest.mark.parametrize("case", golden["dl4j_tests"], ids=lambda case: case["test"])
def test_dl4j_counts(case):
    items = list(JointLoader(labelled(*case["lengths"]), case["mode"]))
    assert (len(items), items.count(None)) == (case["total"], case["nulls"])


@every_mode
@pytest.mark.parametrize("seed", range(4))
def test_random_layouts_resume_at_every_position(mode, seed):
    rng = random.Random(seed)
    sources = labelled(*(rng.randrange(mode is mode.RESET, 6) for _ in range(rng.randrange(1, 5))))
    rounds = (min if mode is mode.STOP_EVERYONE else max)(map(len, sources))
    expected = [
        source[r % len(source)] if r < len(source) or mode is mode.RESET else None
        for r in range(rounds)
        for source in sources
        if r < len(source) or mode is not mode.RELOCATE
    ]
    for consumed in range(len(expected) + 1):
        first, second = (JointLoader(sources, mode, buffer_size=rng.randrange(1, 4)) for _ in range(2))
        head = list(islice(first, consumed))
        second.load_state_dict(unpack(pack(first.state_dict())))
        assert head + list(second) == expected
        assert list(second) == expected


@every_mode
@pytest.mark.parametrize("kind", ["global generator", "own generator", "stateful"])
def test_shuffled_loaders_resume_and_reshuffle(mode, kind):
    loader_class = DataLoader
    if kind == "stateful":
        loader_class = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def build(seed):
        torch.manual_seed(seed)
        generator = torch.Generator().manual_seed(seed) if kind == "own generator" else None
        sets = [range(6), range(100, 120)]
        return JointLoader([loader_class(items, 2, shuffle=True, generator=generator) for items in sets], mode)

    unbroken = build(0)
    passes = [plain(unbroken) for _ in range(3)]
    assert passes[0] != passes[1]
    for consumed in (1, len(unbroken) - 3, len(unbroken)):
        first = build(0)
        list(first)
        head = plain(islice(first, consumed))
        second = build(1)
        second.load_state_dict(first.state_dict())
        assert head + plain(second) == passes[1]
        assert plain(second) == passes[2]


def test_worker_processes_survive_early_exits():
    source = DataLoader(range(8), 2, num_workers=1, persistent_workers=True)
    loader = JointLoader([source], "RELOCATE")
    for _ in range(3):
        next(iter(loader))
    assert plain(loader) == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_set_epoch_reaches_samplers_and_is_saved():
    def build():
        sampler = DistributedSampler(range(20), num_replicas=2, rank=0)
        return JointLoader(
            [DataLoader(range(20), batch_sampler=torch.utils.data.BatchSampler(sampler, 2, False))], "RESET"
        )

    loader = build()
    orders = []
    for epoch in (0, 1, 2):
        loader.set_epoch(epoch)
        orders.append(plain(loader))
    assert orders[0] != orders[1]
    loader.set_epoch(1)
    next(iter(loader))
    for epoch, expected in [(None, orders[1][1:]), (1, orders[1][1:]), (2, orders[2])]:
        resumed = build()
        resumed.load_state_dict(loader.state_dict())
        if epoch is not None:
            resumed.set_epoch(epoch)
        assert plain(resumed) == expected


def test_iterators_lose_nothing_to_an_early_exit_and_resume_on_fresh_ones():
    def build():
        return JointLoader([iter(range(20)), iter(range(100, 120))], "RELOCATE")

    loader, resumed = build(), build()
    assert [list(islice(loader, 2)) for _ in range(3)] == [[0, 100], [1, 101], [2, 102]]
    resumed.load_state_dict(state := loader.state_dict())
    assert list(resumed) == list(loader) == [n + offset for n in range(3, 20) for offset in (0, 100)]
    loader.load_state_dict(state)
    with pytest.raises(ValueError, match="cannot resume"):
        list(loader)


def test_states_that_do_not_fit_are_refused():
    loader = JointLoader(labelled(5), "RELOCATE")
    list(islice(loader, 4))
    with pytest.raises(ValueError, match="1 sources under RELOCATE"):
        JointLoader(labelled(5, 5), "RELOCATE").load_state_dict(loader.state_dict())
    shorter = JointLoader(labelled(2), "RELOCATE")
    shorter.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="ended before batch 4"):
        list(shorter)


@every_mode
def test_streams_ignore_the_mode_and_run_on_threads(mode):
    sources = labelled(30, 7, 50)
    loader = JointLoader(sources, mode)
    with ThreadPoolExecutor(3) as pool:
        for _ in range(2):
            assert list(pool.map(lambda index: list(loader.stream(index)), range(3))) == sources
    with pytest.raises(IndexError, match="no source 3"):
        loader.stream(3)


def test_streams_share_batches_with_the_pass_and_resume():
    loader, resumed = (JointLoader(labelled(3, 3), "RELOCATE") for _ in range(2))
    batches = iter(loader)
    assert next(loader.stream(1)) == [1, 0]
    resumed.load_state_dict(loader.state_dict())
    assert list(batches) == [[0, 0], [1, 1], [0, 1], [1, 2], [0, 2]]
    assert list(resumed.stream(1)) == [[1, 1], [1, 2]]


def test_sources_are_read_in_parallel_and_only_so_far_ahead():
    meeting, made = threading.Barrier(3, timeout=120), [0, 0, 0]

    def source(index):
        meeting.wait()
        for made[index] in count(1):
            yield index

    batches = iter(JointLoader([source(index) for index in range(3)], "STOP_EVERYONE", buffer_size=2))
    assert next(batches) == 0
    wait_for(lambda: sum(made) >= 7)
    time.sleep(0.05)
    assert made == [3, 2, 2]


@every_mode
def test_an_exception_arrives_in_order(mode):
    def failing():
        yield "b0"
        raise KeyError("bad batch")

    seen = []
    with pytest.raises(KeyError, match="bad batch"):
        for batch in JointLoader([["a0", "a1", "a2"], Unsized(failing)], mode):
            seen.append(batch)
    assert seen == ["a0", "b0", "a1"]
    wait_for(lambda: not readers())


@every_mode
def test_no_thread_is_left_behind(mode):
    loader = JointLoader([Unsized(count), range(1000)], mode)
    for _ in loader:
        break
    wait_for(lambda: not readers())
    kept = [iter(loader) for _ in range(100)]
    wait_for(lambda: len(readers()) == 2)
    with pytest.raises(RuntimeError, match="iterated again"):
        next(kept[0])
    assert next(kept[-1]) == 0
    loader.reset()
    wait_for(lambda: not readers())


def test_a_blocked_source_does_not_keep_the_process_alive():
    script = """
import threading
from sparsewire.data import JointLoader
def blocked():
    yield 1
    threading.Event().wait()
batches = iter(JointLoader([blocked()], "RELOCATE"))
print(next(batches))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")


def test_bad_arguments_are_named():
    source = [1]
    for sources, mode, options, message in [
        ([], "RELOCATE", {}, "at least one source"),
        ([source, [1], source], "RELOCATE", {}, "0 and 2 are the same"),
        ([torch.ones(3)] * 2, "RELOCATE", {}, "0 and 1 are the same"),
        ([iter(source)], "RESET", {}, "one-shot"),
        ([None], "RELOCATE", {}, "not iterable"),
        (DataLoader(source), "RELOCATE", {}, "list of sources"),
        ([source], "WRAP", {}, "choose from"),
        ([source], "RELOCATE", {"buffer_size": 0}, "buffer_size"),
        ([source], "RELOCATE", {"devices": []}, "devices"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            JointLoader(sources, mode, **options)
    once = iter(range(2))
    with pytest.raises(ValueError, match="only once"):
        list(JointLoader([Unsized(lambda: once), range(5)], "RESET"))


Pair = namedtuple("Pair", "x name")


@dataclass(frozen=True)
class Box:
    content: object


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("single", "placed"), [(True, [0, 1, 0, 1, 1]), (False, [0, 1, 0, 1, 0])])
def test_nested_batches_are_placed(device, single, placed):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    batch = UserDict(pair=Pair(torch.arange(3), "name"), boxes=[Box((torch.ones(2), 7))])
    devices = ["cpu", device]
    loader = JointLoader([[batch], [batch] * 3, [batch]], "RELOCATE", devices=devices, enforce_single_device=single)
    for got, index in zip(loader, placed, strict=True):
        tensor, number = got["boxes"][0].content
        assert (got["pair"].x.device.type, tensor.device.type) == (devices[index],) * 2
        assert (type(got), got["pair"].name, number) == (UserDict, "name", 7)
        assert tensor.is_meta or got["pair"].x.tolist() == [0, 1, 2]
    assert batch["pair"].x.is_cpu
