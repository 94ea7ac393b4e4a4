"""The board: a small shared file on which each model instance of one server says what it is doing.

An instance owns its slot by a lock, which the kernel releases when the process ends. So a slot that
is filled in and not locked belongs to a process that has died without unloading.
"""

import contextlib
import fcntl
import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_FOLDER, _PREFIX = Path("/dev/shm"), "tritonbatch-board"
_SLOTS = 256
_COUNT = struct.Struct("q")  # The file starts with the number of slots that have ever been used.
_WORK = struct.Struct("qd")  # The level, and until when it holds.
_OWNER = struct.Struct("qq64s128s128s")
_SLOT_BYTES = _WORK.size + _OWNER.size


class Owner(NamedTuple):
    """What never changes in a slot."""

    pid: int
    threads: int  # The most that it computes with.
    gpu: str  # Empty for an instance on the CPU.
    model: str
    cores: int  # A bit for each core that it may use.


def board_path(server_pid: int) -> Path:
    """The start time tells a server from an earlier one with its number, and the namespace from
    one in another container."""
    started = Path(f"/proc/{server_pid}/stat").read_text().rpartition(")")[2].split()[19]
    namespace = os.stat("/proc/self/ns/pid").st_ino
    return _FOLDER / f"{_PREFIX}-{namespace}-{started}-{server_pid}"


def boards_of_running_servers() -> Iterator[Path]:
    for path in _FOLDER.glob(f"{_PREFIX}-*"):
        with contextlib.suppress(OSError, ValueError):
            if path == board_path(int(path.name.rpartition("-")[2])):
                yield path


def dead_models(path: Path) -> list[str]:
    """The models that have lost an instance's process."""
    with contextlib.suppress(FileNotFoundError), contextlib.closing(Board(path, False)) as board:
        return board.dead_models()
    return []


class Board:
    def __init__(self, path: Path, creates: bool = True) -> None:
        self._path, self.own_slot = path, -1
        self._file = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_CREAT * creates, 0o600)
        try:
            if os.fstat(self._file).st_uid != os.geteuid() != 0:
                raise PermissionError(f"{path} belongs to another user")
            # Taking the pages now turns a full /dev/shm into an error, and not into a later crash.
            os.posix_fallocate(self._file, 0, _offset(_SLOTS))
            self._memory = mmap.mmap(self._file, 0)
        except OSError:
            os.close(self._file)
            raise

    @classmethod
    def join(cls, path: Path, owner: Owner) -> "Board":
        board = cls(path)
        with board._alone():
            is_deleted = not os.fstat(board._file).st_nlink  # By the last instance to leave.
            if not is_deleted:
                board._claim(owner)
        if is_deleted:
            board.close()
            return cls.join(path, owner)
        return board

    def _claim(self, owner: Owner) -> None:
        """A dead instance's slot is kept as evidence, until its model is loaded again."""
        for slot in self.slots():
            if self._is_abandoned(slot) and self.owner(slot).model == owner.model:
                self._clear(slot)
        slot = next((each for each in range(_SLOTS) if not self.owner(each).pid), -1)
        if slot < 0 or not self._try_lock(slot, fcntl.F_WRLCK):
            raise OSError(f"the server has more than {_SLOTS} model instances")
        self.own_slot = slot
        texts = (owner.gpu.encode(), owner.model.encode(), owner.cores.to_bytes(128, "little"))
        _OWNER.pack_into(self._memory, _offset(slot) + _WORK.size, *owner[:2], *texts)
        _COUNT.pack_into(self._memory, 0, max(len(self.slots()), slot + 1))

    def slots(self) -> range:
        return range(_COUNT.unpack_from(self._memory)[0])

    def owner(self, slot: int) -> Owner:
        pid, threads, *texts, cores = _OWNER.unpack_from(self._memory, _offset(slot) + _WORK.size)
        gpu, model = (each.rstrip(b"\0").decode(errors="replace") for each in texts)
        return Owner(pid, threads, gpu, model, int.from_bytes(cores, "little"))

    def work(self, slot: int) -> tuple[int, float]:
        """The most urgent level that the instance has, and the time at which that claim lapses."""
        return _WORK.unpack_from(self._memory, _offset(slot))

    def write_work(self, level: int, until: float) -> None:
        _WORK.pack_into(self._memory, _offset(self.own_slot), level, until)

    def dead_models(self) -> list[str]:
        with self._alone():
            return [self.owner(slot).model for slot in self.slots() if self._is_abandoned(slot)]

    def _is_abandoned(self, slot: int) -> bool:
        if slot == self.own_slot or not self._try_lock(slot, fcntl.F_RDLCK):
            return False
        is_filled_in = bool(self.owner(slot).pid)
        self._try_lock(slot, fcntl.F_UNLCK)
        return is_filled_in

    def close(self) -> None:
        if self.own_slot >= 0:
            with self._alone():
                self._clear(self.own_slot)
                self._try_lock(self.own_slot, fcntl.F_UNLCK)
                if not any(self.owner(slot).pid for slot in self.slots()):
                    self._path.unlink(missing_ok=True)
        # A thread that is still in a call may look once more, so it gets an empty board.
        self._memory, self.own_slot = mmap.mmap(-1, _offset(_SLOTS + 1)), _SLOTS
        os.close(self._file)

    def _clear(self, slot: int) -> None:
        self._memory[_offset(slot) : _offset(slot + 1)] = bytes(_SLOT_BYTES)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def _try_lock(self, slot: int, kind: int) -> bool:
        """This kind of lock belongs to the open file, so one process may hold several slots."""
        try:
            fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, 0, slot, 1, 0))
        except (BlockingIOError, PermissionError):
            return False
        return True


def _offset(slot: int) -> int:
    return _COUNT.size + slot * _SLOT_BYTES
