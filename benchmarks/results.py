"""What compare.py measures, and what it keeps of a run."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

US = "shardgrad"
COMPILED = "shardgrad compiled"
PEERS = {"torch": "PyTorch", "compile": "torch.compile", "libtorch": "libtorch", "jax": "JAX"}
THREADS = 2
SHARDING_TARGET = 1.15  # Our time on two devices over our time on one, at most.
MEMORY_TARGET = 0.5  # Our peak for gpt over PyTorch's, at most.
# For our compiled step, at least: our eager step's time over its, and the fastest peer's over its.
COMPILED_TARGETS = {"tiny": (1 / 1.2, None), "gpt": (1.08, 1.4)}
USUAL_COMPILED_TARGETS = (1 / 1.05, None)
SIZES = {"tiny": (32, 64), "mlp": (128, 512), "cnn": (64, 32), "gpt": (8, 256)}  # Batch, width.


@dataclass(frozen=True)
class Row:
    workload: str
    style: str  # Empty for one device.
    target: float  # The fastest peer's time over ours, at least.
    own_style: str = ""  # A style of ours that is held to SHARDING_TARGET.

    @property
    def title(self) -> str:
        return self.workload + (f" on {THREADS} devices, {self.style}" if self.style else "")


ROWS = {
    "tiny": Row("tiny", "", 2.5),
    "mlp": Row("mlp", "", 1.25),
    "cnn": Row("cnn", "", 1.5),
    "gpt": Row("gpt", "", 1.25),
    "tiny-data": Row("tiny", "data", 3),
    "tiny-tensor": Row("tiny", "tensor", 3),
    "gpt-data": Row("gpt", "data", 1.7, own_style="data"),
    "gpt-tensor": Row("gpt", "tensor", 1.7, own_style="vocabulary"),
}


@dataclass
class Series:
    """One program's rounds in one row."""

    row: str
    program: str  # US, COMPILED or a key of PEERS.
    style: str
    version: str = ""
    rounds: list[dict[str, Any]] = field(default_factory=list)
    failure: str = ""

    @property
    def name(self) -> str:
        return PEERS.get(self.program, self.program)

    @property
    def times(self) -> list[float]:
        """Each round's median step, in milliseconds."""
        return [result["ms_per_step"] for result in self.rounds]

    @property
    def median(self) -> float:
        return statistics.median(self.times)

    @property
    def peak_mib(self) -> int:
        return max(int(result["peak_rss_mib"]) for result in self.rounds)


@dataclass
class Results:
    processor: str
    rounds: int
    seconds: float
    batch: int | None
    width: int | None
    losses_checked: bool
    series: list[Series] = field(default_factory=list)

    @property
    def rows(self) -> list[str]:
        return list(dict.fromkeys(series.row for series in self.series))

    def has_usual_sizes(self, row: str) -> bool:
        batch, width = SIZES[ROWS[row].workload]
        return self.batch in (None, batch) and self.width in (None, width)

    def find(self, row: str, program: str, style: str | None = None) -> Series | None:
        """By default, in the row's own style."""
        wanted = (row, program, ROWS[row].style if style is None else style)
        return next((s for s in self.series if (s.row, s.program, s.style) == wanted), None)

    def finished(self, row: str, program: str, style: str | None = None) -> Series | None:
        series = self.find(row, program, style)
        return series if series and not series.failure else None

    def fastest_peer(self, row: str) -> Series | None:
        peers = [series for peer in PEERS if (series := self.finished(row, peer))]
        return min(peers, key=lambda series: series.median, default=None)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> "Results":
        saved = json.loads(path.read_bytes())
        return Results(**saved | {"series": [Series(**series) for series in saved["series"]]})
