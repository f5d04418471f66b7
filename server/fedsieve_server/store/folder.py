"""Where everything lives in a run folder, and who may write there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedsieve_common.errors import StoreError


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.history = path / "rounds.jsonl"
        self.summary = path / "summary.json"
        self.report = path / "report.html"
        self.invites = path / "invites"
        self.local = path / "local"
        self.state = path / "state"
        self.manifest = self.state / "run.json"
        self.frozen = self.state / "frozen.safetensors"
        self.site_states = self.state / "sites"
        self.announcement = self.state / "address.json"
        self.presence = self.state / "presence.json"
        self.roster = self.state / "roster.json"
        self.identity = self.state / "identity.pem"
        self._lock = self.state / "lock"

    def segment(self, first_round: int) -> Path:
        return self.state / f"steps-{first_round:08}.log"

    def segments(self) -> list[Path]:
        return sorted(self.state.glob("steps-*.log"))

    def snapshot(self, round_number: int) -> Path:
        return self.state / f"snapshot-{round_number:08}.bin"

    def snapshots(self) -> list[Path]:
        return sorted(self.state.glob("snapshot-*.bin"))

    def create(self) -> None:
        if not self.state.is_dir():
            for path in (self.model, self.history, self.summary, self.report):
                if path.exists():
                    raise StoreError(f"{path} is not from a run that can be resumed; choose another --out")
        with self.writing():
            self.state.mkdir(parents=True, exist_ok=True)

    def require(self) -> None:
        if not self.state.is_dir():
            raise StoreError(f"{self.path} is not a run folder; give the --out of a `serve`, `run` or `simulate`")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Makes this process the folder's one coordinator. The kernel lets go if the process dies."""
        self.create()
        lock = FileLock(self._lock, thread_local=False)
        with self.writing():
            try:
                lock.acquire(timeout=1)  # long enough to outwait a glance by `is_held`
            except Timeout:
                raise StoreError(f"Another coordinator is using {self.path}; stop it or choose another --out") from None
        try:
            yield
        finally:
            lock.release()

    def is_held(self) -> bool:
        try:
            with FileLock(self._lock, timeout=0):
                return False
        except Timeout:
            return True

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"Cannot write to {self.path}: {error.strerror or error}. "
                "Every committed round is safe; mend that, and the same command resumes"
            ) from None
