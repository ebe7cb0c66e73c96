"""Brings together the reports of the ranks that torchrun starts, each of which runs the same command.

They meet in a folder and use no collective, so a rank that fails holds up no other. Each leaves its report there and
writes the outputs from all that it finds. The last one removes the folder.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from preheat.entry.digest import of_inputs
from preheat.host import ranks
from preheat.report.result import Report, combine, load, write


@dataclass(frozen=True)
class Meeting:
    """The folder in which the ranks of one job leave their reports."""

    folder: Path
    rank: int
    size: int
    # The ranks on this node. Without a shared file system, they are all that this one will see.
    neighbours: range

    @classmethod
    def of_this_job(cls, output: Path | None) -> Meeting | None:
        """Returns this job's meeting, or None unless this process is one of several ranks."""
        rank, size, local_rank = ranks.rank(), ranks.world_size(), ranks.number_in("LOCAL_RANK")
        if rank is None or size < 2:
            return None
        first = 0 if local_rank is None else rank - local_rank
        job = of_inputs([os.environ.get(name) for name in ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")])[:12]
        beside = output.absolute().parent if output else Path(tempfile.gettempdir())
        folder = beside / f".preheat-report-{os.getuid()}-{job}"
        return cls(folder, rank, size, range(first, first + (ranks.number_in("LOCAL_WORLD_SIZE") or size)))

    def _file(self, rank: int) -> Path:
        return self.folder / f"{rank}.json"

    def arrive(self) -> None:
        """Removes any report that an earlier attempt at the job left for this rank."""
        self._file(self.rank).unlink(missing_ok=True)

    @contextlib.contextmanager
    def joining(self, report: Report) -> Iterator[tuple[Report, bool]]:
        """Adds this rank's report, and yields the job's report so far and whether this node's ranks are all in it.

        No other rank writes during the block.
        """
        from filelock import FileLock

        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self.folder / "lock"):
            write(self._file(self.rank), report.to_json())
            present = [rank for rank in range(self.size) if self._file(rank).exists()]
            whole = combine(load(self._file(rank)) for rank in present)
            if len(present) < self.size:
                whole.notes.append(f"This covers {len(present)} of the job's {self.size} ranks.")
            yield whole, set(self.neighbours) <= set(present)
        if len(present) == self.size:
            shutil.rmtree(self.folder, ignore_errors=True)
