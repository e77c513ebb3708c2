"""Threads that share the rows of one product, and are handed work in about a microsecond.

The caller posts a job and claims pieces like any worker, so it never waits for a worker that has not
begun. On a busy machine it simply does more itself. Idle workers yield their core, and soon sleep.
"""

import atexit
import ctypes
import enum
import os
import threading
from collections.abc import Sequence

import numpy as np

from coremill.engines.apple import performance_cores
from coremill.engines.interpreter.kernels.jit import WORD, Cell, Code, Routine, Value
from coremill.errors import CoremillError
from coremill.utils.threads import core_count, once

_USUAL_THREADS = 8  # memory, not arithmetic, is the limit beyond this
_MAX_THREADS = 128  # each sleeper is woken with a byte of the board's junk
_IDLE_SPINS = 2000  # between yields, each of which may miss the start of a job
_YIELDS_BEFORE_SLEEP = 2000
_SPINS_BEFORE_YIELD = 200_000
_READ_AHEAD_BYTES = 1 << 21
_JOB_WORDS = 7  # routine, rows, rows in a piece, and four arguments
ENTRY_WORDS = _JOB_WORDS + 1  # and the address that the next job is likely to read


class _Board(enum.IntEnum):
    """Byte offsets in the memory that the threads share. What they write often has a cache line to itself."""

    UNCLAIMED = 0
    UNFINISHED = 128
    JOB = 256
    FOLLOWING = 312
    TAKEN = 384
    SLEEPERS = 512
    STOPPING = 520
    PIPE_OUT = 528
    PIPE_IN = 536
    JUNK = 640
    SIZE = 768


def _read(address: Value) -> Value:
    return Value(address.code, address.code.builder.load_atomic(address.pointer(WORD), "acquire", 8))


def _change(address: Value, how: str, operand: Value | int) -> Value:
    """Emit an atomic `add` or `xchg`, and return the old value."""
    code = address.code
    return Value(code, code.builder.atomic_rmw(how, address.pointer(WORD), code.value(operand).ir, "seq_cst"))


def _libc(code: Code, name: str, *arguments: Value) -> None:
    address = ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p).value
    assert address is not None
    code.call_address(code.value(address), *arguments)


def _work(code: Code, board: Value) -> None:
    """Claim and run pieces until none is left. A claim holds the job in place, so it is read after."""
    with code.while_(lambda: _read(board + _Board.UNCLAIMED) > 0):  # noqa: SIM117
        with code.when((left := _change(board + _Board.UNCLAIMED, "add", -1)) > 0):
            routine, rows, piece, *arguments = (board + _Board.JOB).words(_JOB_WORDS)
            first = ((rows + piece - 1) // piece - left) * piece
            code.call_address(routine, *arguments, first, (first + piece).at_most(rows))
            _change(board + _Board.UNFINISHED, "add", -1)


def _read_ahead(code: Code, board: Value) -> None:
    """While the caller runs small ops, bring the next weights into the cache. A prefetch cannot fault."""
    start, done = _read(board + _Board.FOLLOWING), Cell(code.value(0))
    with code.while_(
        lambda: (start > 0) & (done.get() < _READ_AHEAD_BYTES) & (_read(board + _Board.UNCLAIMED) < 1)
    ):
        for line in range(0, 1024, 64):
            code.prefetch(start + done.get() + line)
        done.set(done.get() + 1024)


def _serve(code: Code, board: Value) -> None:
    idle = Cell(code.value(0))
    with code.while_(lambda: _read(board + _Board.STOPPING).equals(0)):
        with code.when(_read(board + _Board.UNCLAIMED) > 0):
            _work(code, board)
            _read_ahead(code, board)
            idle.set(code.value(0))
        spins = Cell(code.value(0))
        with code.while_(lambda: (spins.get() < _IDLE_SPINS) & (_read(board + _Board.UNCLAIMED) < 1)):
            spins.set(spins.get() + 1)
        with code.when(spins.get().equals(_IDLE_SPINS)):
            _libc(code, "sched_yield")
        idle.set(idle.get() + 1)
        with code.when(idle.get() > _YIELDS_BEFORE_SLEEP):
            _change(board + _Board.SLEEPERS, "add", 1)
            _libc(code, "read", (board + _Board.PIPE_OUT).load(), board + _Board.JUNK, code.value(1))
            idle.set(code.value(0))


def _share(code: Code, board: Value, job: Sequence[Value], following: Value) -> None:
    """Run a job with the workers' help. The caller has taken the board."""
    for n, word in enumerate(job):
        (board + _Board.JOB + 8 * n).store(word)
    (board + _Board.FOLLOWING).store(following)
    pieces = (job[1] + job[2] - 1) // job[2]
    _change(board + _Board.UNFINISHED, "xchg", pieces)
    _change(board + _Board.UNCLAIMED, "xchg", pieces)
    with code.when((sleepers := _change(board + _Board.SLEEPERS, "xchg", 0)) > 0):
        _libc(code, "write", (board + _Board.PIPE_IN).load(), board + _Board.JUNK, sleepers)
    _work(code, board)
    spins = Cell(code.value(0))
    with code.while_(lambda: _read(board + _Board.UNFINISHED) > 0):
        spins.set(spins.get() + 1)
        with code.when(spins.get() > _SPINS_BEFORE_YIELD):
            _libc(code, "sched_yield")


def _run(code: Code, board: Value, job: Sequence[Value], following: Value) -> None:
    """Emit a job's run. It runs alone if it is one piece, or if another of the program's threads has the board."""
    routine, rows, piece, *arguments = job
    is_alone = Cell(code.value(1))
    with code.when(piece < rows):
        is_alone.set(_change(board + _Board.TAKEN, "xchg", 1))
    with code.when(is_alone.get() > 0):
        code.call_address(routine, *arguments, code.value(0), rows)
    with code.when(is_alone.get() < 1):
        _share(code, board, job, following)
        _change(board + _Board.TAKEN, "xchg", 0)


def _post(code: Code, job: Value, x: Value, out: Value, count: Value) -> None:
    board, routine, rows, piece, descriptor, following = job.array_data().words(6)
    _run(code, board, (routine, rows, piece, descriptor, x.array_data(), out.array_data(), count), following)


def _play(code: Code, board: Value, entries: Value, count: Value) -> None:
    with code.loop(0, count) as index:
        *job, following = (entries.array_data() + index * (8 * ENTRY_WORDS)).words(ENTRY_WORDS)
        _run(code, board, job, following)


@once
def _player() -> Routine:
    return Routine(_play, "iai")


def thread_count() -> int:
    """Return the pool's size. A job waits for its slowest piece, so efficiency cores are left out by default."""
    stated = os.environ.get("COREMILL_THREADS", "").strip()
    if not stated:
        return min(performance_cores() or core_count(), _USUAL_THREADS)
    if not (stated.isdecimal() and 1 <= int(stated) <= _MAX_THREADS):
        raise CoremillError(f"COREMILL_THREADS is {stated!r}. Set it from 1 to {_MAX_THREADS}, or unset it.")
    return int(stated)


class Pool:
    """The worker threads. `run(job, x, out, count)` shares `routine(descriptor, x, out, count, first, last)` out."""

    def __init__(self) -> None:
        self.size = thread_count()
        self._board = np.zeros(_Board.SIZE // 8, np.int64)
        self._board[[_Board.PIPE_OUT // 8, _Board.PIPE_IN // 8]] = os.pipe()
        self._post = Routine(_post, "aaai")
        self._serve = Routine(_serve, "i")
        self.run = self._post.call
        self._workers = [
            threading.Thread(target=self._serve.call, args=(self._board.ctypes.data,), daemon=True)
            for _ in range(self.size - 1)
        ]
        for worker in self._workers:
            worker.start()
        atexit.register(self._stop)  # before Python frees the code that the workers are in

    def job(self, routine: Routine, descriptor: int, rows: int, piece: int, following: int = 0) -> np.ndarray:
        """Describe a job over `rows`, `piece` at a time. `following` is the address that the next is likely to read."""
        words = [self._board.ctypes.data, routine.address, rows, piece, descriptor, following]
        return np.array(words, np.int64)

    def play(self, entries: np.ndarray, count: int) -> None:
        """Run the `count` jobs at the start of `entries`, one after another."""
        _player().call(self._board.ctypes.data, entries, count)

    def _stop(self) -> None:
        self._board[_Board.STOPPING // 8] = 1
        os.write(self._board[_Board.PIPE_IN // 8], bytes(len(self._workers)))
        for worker in self._workers:
            worker.join()


@once
def shared_pool() -> Pool:
    """Return the process's one pool."""
    return Pool()
