"""What runs inside a process that `launch` started."""

import atexit
import gc
import io
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

_ORPHAN_SECONDS = 10.0


@dataclass(frozen=True)
class Failure:
    error: BaseException
    traceback: str
    time: float


@dataclass(frozen=True)
class Copied:
    """Arrives in a new process as the pickle of `value`.

    Queues and locks travel as usual, but tensors are copied: torch would put them in shared memory, and every
    worker would then train the same weights.
    """

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        pickler = ForkingPickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = {
            kind: reducer
            for kind, reducer in pickler.dispatch_table.items()
            if getattr(reducer, "__module__", None) != "torch.multiprocessing.reductions"
        }
        try:
            pickler.dump(self.value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"launch() needs a function from the top level of a module, and arguments that pickle: {error}"
            ) from error
        return bytes, (buffer.getvalue(),)


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """What a worker takes from its parent as it is now. A fork server has them as they were when it started."""

    environment: dict[str, str]
    stdout: Connection
    stderr: Connection
    start_method: str | None
    folder: str

    def adopt(self) -> None:
        os.environ.clear()
        os.environ.update(self.environment)
        for source, stream in ((self.stdout, sys.stdout), (self.stderr, sys.stderr)):
            os.dup2(source.fileno(), stream.fileno())
            source.close()
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(line_buffering=True)
        multiprocessing.set_start_method(self.start_method, force=True)
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        torch.default_generator.seed()
        np.random.seed()


def work(rank: int, workers: int, call: bytes, surroundings: Surroundings, pipe: Connection) -> None:
    """Send one outcome down `pipe`, which closes only when this process ends."""
    if multiprocessing.get_start_method() == "forkserver":
        gc.freeze()  # A collection would touch, and so copy, every page inherited from the server.
    pipe = _held_until_exit(pipe)
    try:
        signal.signal(signal.SIGINT, _interrupt_once)
        surroundings.adopt()
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        threading.Thread(target=_follow_parent, args=(surroundings.folder,), name="parent-watch", daemon=True).start()
        function, args = pickle.loads(call)
        store = dist.FileStore(os.path.join(surroundings.folder, "store"), workers)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=workers)
        dist.barrier()  # A quick worker must not exit while a slow one is still connecting to it.
        outcome = pickle.dumps(function(*args), pickle.HIGHEST_PROTOCOL)
    except BaseException as error:
        clean = isinstance(error, SystemExit) and not error.code
        outcome = pickle.dumps(None if clean else Failure(_portable(error), traceback.format_exc(), time.monotonic()))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(BrokenPipeError):
        pipe.send_bytes(outcome)
    atexit._run_exitfuncs()  # A forked process would leave without them.


class _Held(Connection):
    def __del__(self) -> None:
        """Leave the closing to the kernel."""


def _held_until_exit(pipe: Connection) -> Connection:
    with pipe:
        held = _Held(os.dup(pipe.fileno()), readable=False)
    os.register_at_fork(after_in_child=held.close)  # A DataLoader's processes must not keep it open.
    return held


def _interrupt_once(_number: int, _frame: object) -> None:
    """Ctrl-C arrives from the terminal and again from the parent. The second must not cut a save short."""
    signal.signal(signal.SIGINT, lambda *_: None)
    raise KeyboardInterrupt


def _follow_parent(folder: str) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_ORPHAN_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)


@dataclass(frozen=True)
class _Uninitialized:
    """Unpickles as `error` without calling an `__init__` whose parameters differ from `error.args`."""

    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        kind = type(self.error)
        return kind.__new__, (kind, *self.error.args), vars(self.error)


def _portable(error: BaseException) -> Any:
    """Something that unpickles as `error`, or as near to it as can be."""
    for candidate in (error, _Uninitialized(error)):
        with suppress(Exception):
            if str(pickle.loads(pickle.dumps(candidate))) == str(error):
                return candidate
    return RuntimeError(f"{type(error).__name__}: {error}")
