"""Finds a Triton server, starts it on loopback, and leaves nothing behind."""

import contextlib
import importlib.util
import itertools
import math
import os
import re
import shlex
import shutil
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import venv
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..._errors import ToolError
from ..._schedule.board import board_path, dead_models
from .strategy import DEFAULT_BACKENDS, backends_with_strategy

LOOPBACK = "127.0.0.1"
_EXIT_SECONDS = 30  # Triton's default for --exit-timeout-secs.
_EXIT_MARGIN_SECONDS = 15
_STUCK = "Failed to preinitialize Python stub"  # after this, the server waits for ever
_SERVICES = ("http", "grpc", "metrics")


def embedded_root() -> Path | None:
    """The package folder of NVIDIA's wheel, which holds a whole server."""
    spec = importlib.util.find_spec("pytriton")
    return Path(spec.origin).parent if spec and spec.origin else None


def embedded_libraries() -> list[Path]:
    root = embedded_root()
    return [root.parent / "nvidia_pytriton.libs"] if root else []


def with_library_path(folders: Sequence[Path | str]) -> dict[str, str]:
    paths = [*map(str, folders), os.environ.get("LD_LIBRARY_PATH", "")]
    return {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths))}


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def _own_libpython() -> dict[str, str]:
    """The wheel's stub for Python 3.13 brings a libpython, which fits no other build's modules.
    Loading this interpreter's own first overrides it."""
    major, minor = sys.version_info[:2]
    own = Path(sysconfig.get_config_var("LIBDIR"), f"libpython{major}.{minor}.so.1.0")
    brought = any(
        any(each.glob(f"libpython{major}-*.{minor}.so*")) for each in embedded_libraries()
    )
    if not (brought and own.exists()):
        return {}
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {own}".strip()}


def _python_for_models(scratch: Path) -> Path:
    """Makes an environment that only runs start-up code, and returns its folder of programs.

    The embedded server starts Python in isolation: in the ASCII locale, and blind to PYTHONPATH and
    to the user's own packages. The code makes it see what `tritonbatch check` sees.
    """
    listed = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    first = [os.path.abspath(each) for each in listed if each]
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    home = scratch / "python"
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "start_up.pth").write_text("import _tritonbatch_start_up\n")
    (packages / "_tritonbatch_start_up.py").write_text(
        "import locale, site, sys\n"
        f"sys.prefix, sys.exec_prefix = {sys.prefix!a}, {sys.exec_prefix!a}\n"
        f"sys.executable = {sys.executable!a}\n"
        f"sys.path[:0] = {first!a}\n"
        f"list(map(site.addsitedir, {[*user, *site.getsitepackages()]!a}))\n"
        "locale.setlocale(locale.LC_CTYPE, 'C.UTF-8')\n"
        "sys.stdout.reconfigure(encoding='utf-8', line_buffering=True)\n"
        "sys.stderr.reconfigure(encoding='utf-8', errors='backslashreplace')\n"
    )
    return home / "bin"


def _command(scratch: Path) -> tuple[list[str], dict[str, str]]:
    programs = [str(Path(sys.executable).parent)]
    if found := shutil.which("tritonserver"):
        command, environment = [found], dict(os.environ)
    else:
        root = embedded_root()
        if root is None:
            raise ToolError(
                "there is no tritonserver on PATH. To use NVIDIA's embedded one, install "
                "tritonbatch with its `server` extra, or run: pip install nvidia-pytriton==0.7.0"
            )
        home = root / "tritonserver"
        version = "{}.{}".format(*sys.version_info)
        stub = home / "python_backend_stubs" / version / "triton_python_backend_stub"
        if not stub.exists():
            raise ToolError(f"the embedded server does not support Python {version}")
        backend = scratch / "backends" / "python"
        backend.mkdir(parents=True)
        for file in (stub, *(home / "backends" / "python").glob("*triton_python*")):
            (backend / file.name).symlink_to(file)
        programs.insert(0, str(_python_for_models(scratch)))
        command = [str(home / "bin" / "tritonserver"), f"--backend-directory={backend.parent}"]
        environment = with_library_path([sysconfig.get_config_var("LIBDIR"), *embedded_libraries()])
        environment |= _own_libpython()
    # A model's process takes its packages from the first python3 on PATH.
    environment["PATH"] = os.pathsep.join([*programs, os.environ.get("PATH", "")])
    return command, environment


def _last_value(flags: Sequence[str], name: str) -> str | None:
    """Of a flag that is given several times, Triton uses the last."""
    words = [word for flag in flags for word in flag.split("=", 1)]
    values = [value for word, value in itertools.pairwise(words) if word == name]
    return values[-1] if values else None


def _strategy_flags(command: Sequence[str], scratch: Path) -> list[str]:
    """The flags that, added to a server's command, give its Python backend the batch strategy."""
    backends = Path(_last_value(command, "--backend-directory") or DEFAULT_BACKENDS)
    linked = backends_with_strategy(backends, scratch)
    return [f"--backend-directory={linked}"] if linked else []


class Server:
    """A Triton process for the length of a `with` block, which is entered once it is ready.

    Args:
        repository: The model repository.
        ports: For HTTP, gRPC and metrics. The default is any free ones.
        flags: More flags for the server. They win over the defaults.
        echo: Receives each line of the server's log.
        supply_strategy: Give the batch strategy to each model that imports tritonbatch and has no
            strategy of its own. Otherwise a model has it only if its folder or config says so.
        deadline: When the start is broken off with TimeoutError, by `time.monotonic`.
    """

    def __init__(
        self,
        repository: Path,
        ports: Sequence[int] | None = None,
        flags: Sequence[str] = (),
        echo: Callable[[str], object] | None = None,
        supply_strategy: bool = False,
        deadline: float = math.inf,
    ) -> None:
        self.repository = repository.resolve()
        self.ports = dict(zip(_SERVICES, ports or free_ports(3), strict=True))
        self._flags = list(flags)
        self._echo = echo
        self._supply_strategy = supply_strategy
        self._deadline = deadline
        self._lines: list[str] = []
        self._ready = False
        self._stuck = False
        # Triton may wait so long for its connections, and again for its models.
        stated = self.flag("--exit-timeout-secs") or ""
        limit = int(stated) if stated.isdigit() else _EXIT_SECONDS
        self.stop_seconds: float = 2 * limit + _EXIT_MARGIN_SECONDS

    def url(self, service: str) -> str:
        return f"{'grpc' if service == 'grpc' else 'http'}://{LOOPBACK}:{self.ports[service]}"

    @property
    def log(self) -> str:
        return "".join(self._lines)

    def flag(self, name: str) -> str | None:
        return _last_value(self._flags, name)

    def dead_models(self) -> list[str]:
        """Those that use tritonbatch, and whose process has ended without being unloaded."""
        return dead_models(self._board)

    def _listeners(self) -> Iterator[tuple[str, str]]:
        for service in _SERVICES:
            if (self.flag(f"--allow-{service}") or "true").lower() in ("true", "1", "on"):
                yield service, self.flag(f"--{service}-address") or LOOPBACK

    def __enter__(self) -> "Server":
        self._check()
        with contextlib.ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tritonbatch_")))
            command, environment = _command(scratch)
            self.memory_prefix = f"{scratch.name}_"
            command += [
                f"--model-repository={self.repository}",
                f"--backend-config=python,shm-region-prefix-name={self.memory_prefix}",
                *(f"--{name}-address={address}" for name, address in self._listeners()),
                *(f"--{name}-port={self.ports[name]}" for name, _ in self._listeners()),
                *self._flags,
            ]
            if self._supply_strategy:
                command += _strategy_flags(command, scratch)
            # In a session of its own, Ctrl-C reaches it once, and one signal reaches all its parts.
            self.process = subprocess.Popen(
                [*_dies_with_parent(), *command],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            )
            self._board = board_path(self.process.pid)
            self._reader = threading.Thread(target=self._read, daemon=True)
            self._reader.start()
            stack.callback(self._stop)
            self._wait_until_ready()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _check(self) -> None:
        if not self.repository.is_dir():
            raise ToolError(f"{self.repository} is not a folder")
        if (self.repository / "config.pbtxt").exists():
            parent = shlex.quote(str(self.repository.parent))
            raise ToolError(
                f"{self.repository} is one model. Serve the folder that holds it: {parent}"
            )
        if not shutil.which("bash"):
            raise ToolError("there is no bash on PATH, and Triton starts each Python model with it")
        for service, address in self._listeners():
            try:
                family = socket.AF_INET6 if ":" in address else socket.AF_INET
                socket.create_server(
                    (address.strip("[]"), self.ports[service]), family=family
                ).close()
            except (OSError, OverflowError) as error:
                raise ToolError(
                    f"cannot listen on {address}:{self.ports[service]} ({error}). "
                    f"Choose another with --{service}-port"
                ) from None

    def _wait_until_ready(self) -> None:
        """Triton opens its ports once the models are loaded. Its log is no guide to that: flags
        can silence it, and it announces each service before the port is bound."""
        for service, address in self._listeners():
            while not _accepts(address.strip("[]"), self.ports[service]):
                if self._stuck or has_ended(self.process):
                    self._reader.join(0 if self._stuck else 2)
                    raise ToolError(explain(self.log))
                if time.monotonic() >= self._deadline:
                    raise TimeoutError
                time.sleep(0.05)
        self._ready = True

    def _read(self) -> None:
        with self.process.stdout or contextlib.nullcontext(()) as lines:
            for line in lines:
                self._lines.append(line)
                if len(self._lines) > 40_000:
                    del self._lines[:20_000]
                if self._echo:
                    with contextlib.suppress(OSError):  # the server must never block on its log
                        self._echo(line)
                self._stuck |= _STUCK in line

    def _stop(self) -> None:
        try:
            if self._ready and not has_ended(self.process):
                os.kill(self.process.pid, signal.SIGINT)
                has_ended(self.process, self.stop_seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._reader.join(2)
            for left in Path("/dev/shm").glob(f"{self.memory_prefix}*"):  # by a crashed model
                left.unlink(missing_ok=True)
            self._board.unlink(missing_ok=True)


def has_ended(process: subprocess.Popen[str], within_seconds: float = 0.0) -> bool:
    """Ctrl-C within `Popen.poll`, or a `wait` with a timeout, can leave their lock taken, and the
    next `wait` then never returns. This takes no lock."""
    deadline, only_look = time.monotonic() + within_seconds, os.WEXITED | os.WNOHANG | os.WNOWAIT
    while process.returncode is None and not os.waitid(os.P_PID, process.pid, only_look):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return True


def _accepts(address: str, port: int) -> bool:
    try:
        with socket.create_connection((address, port), timeout=1) as probe:
            return bool(probe.getsockname() != probe.getpeername())  # TCP can connect to itself
    except OSError:
        return False


def _dies_with_parent() -> list[str]:
    """A prefix that ends the server even if this process is killed outright."""
    setpriv = shutil.which("setpriv")
    main = threading.current_thread() is threading.main_thread()  # the signal follows the thread
    return [setpriv, "--pdeathsig", "TERM"] if setpriv and main else []


def explain(log: str) -> str:
    """The few lines of a server's log that say why it did not start."""
    log = unescaped(log)
    reasons = []
    for model, text in re.findall(
        r"failed to load '([^']+)' version \d+: (.*?)\"?\n[IWE]\d{4} ", log, re.S
    ):
        message, _, frames = text.partition("\n\nAt:")
        own = [
            frame
            for frame in re.findall(r"(\S+\.py)\((\d+)\)", frames)
            if "-packages/" not in frame[0]
        ]
        own = [frame for frame in own if Path(__file__).parents[2] not in Path(frame[0]).parents]
        where = " ({}, line {})".format(*own[0]) if own else ""
        reasons.append(f"{model}: {message.removeprefix('Internal: ').strip()[:1000]}{where}")
    reasons += re.findall(rf"{_STUCK}: (.*?)\"?\n", log)
    reasons += re.findall(r"Error parsing text-format \S+ (.*)", log)
    for model, text in re.findall(r"Poll failed for model directory '([^']+)': (.*?)\"?\n", log):
        reasons.append(f"{model}: {text}")
    if not reasons:
        lines = [line.strip() for line in log.splitlines() if line.strip()]
        flagged = [line for line in lines if re.match(r"E\d{4} |error|.*unrecognized option", line)]
        reasons = [line for line in flagged if "CudaDriverHelper" not in line][-4:] or lines[-4:]
    return "\n  ".join(["the server did not start:", *dict.fromkeys(reasons)])


@contextlib.contextmanager
def explaining_errors(server: Server) -> Iterator[Server]:
    """Runs the server. An error is looked up in its log, which is whole only once it has ended."""
    try:
        with server:
            yield server
    except ToolError as error:
        raise ToolError(logged_error(str(error), server.log)[0]) from None


def logged_error(message: str, log: str) -> tuple[str, str]:
    """A client's message with each pointer to the log replaced by what stands there, and the
    traceback that goes with the first."""
    entries = []
    for pointer in re.finditer(r"see error (\w+) in the server's log", message):
        if f"error {pointer[1]}: " not in log:
            continue
        entry = unescaped(log).partition(f"error {pointer[1]}: ")[2]
        entries.append(re.split(r'\n"\n|tritonbatch: ', entry)[0].strip())  # up to the next record
        message = message.replace(pointer[0], entries[-1].splitlines()[-1])
    return message, entries[0] if entries else ""


def unescaped(log: str) -> str:
    """Triton writes each record on one line, as a quoted string."""
    return log.replace("\\n", "\n").replace('\\"', '"')
