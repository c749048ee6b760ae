"""Times the reading of a table of candidates whose rows are shuffled, as CSV, Parquet and a frame.

The target: ten million rows in under a minute and 3 GB. Each reader runs in a process of its own.
The peer is pandas, which only loads the same file and sorts its rows, and makes no groups.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from casi.files import groups_from_table, read_groups

ROLLOUTS, ACTIONS, CANDIDATES = 8, 5, 20
_DOCUMENTS = 8_841_823  # as many as MS MARCO has passages


def write_tables(folder: Path, rows: int) -> None:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv
    import pyarrow.parquet

    def text(prefix: str, numbers: Any) -> Any:
        return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")

    rng = np.random.default_rng(0)
    action = rng.permutation(rows) // CANDIDATES
    rollout = action // ACTIONS
    group, document = rollout // ROLLOUTS, rng.integers(_DOCUMENTS, size=rows)
    table = pa.table(
        {
            "group": text("step-3/q", group),
            "query": text("what a user asked in question ", group),
            "rollout": rollout % ROLLOUTS,
            "advantage": np.sin(rollout).round(4),
            "action": text("the policy's rewrite number ", action),
            "key": text("D", document),
            "rank_score": rng.random(rows).round(6),
            "value": document % 4,
        }
    )
    pyarrow.csv.write_csv(table, folder / "log.csv")
    pyarrow.parquet.write_table(table, folder / "log.parquet")


def read_file(path: Path) -> int:
    return count_candidates(read_groups(path))


def read_frame(path: Path) -> int:
    import pandas as pd

    return count_candidates(groups_from_table(pd.read_parquet(path)))


def load_and_sort(path: Path) -> int:
    import pandas as pd

    frame = pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)
    return len(frame.sort_values(["group", "rollout", "action", "rank_score"]))


def count_candidates(groups: Any) -> int:
    return sum(len(a.keys) for g in groups for r in g.rollouts for a in r.actions)


def measure(read: Callable[[Path], int], path: Path) -> str:
    start, cpu_start = time.perf_counter(), time.process_time()
    rows = read(path)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"{rows:,} rows, {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {peak / 1e6:,.0f} MB"


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


READERS = {
    "csv": (read_file, "log.csv"),
    "parquet": (read_file, "log.parquet"),
    "frame": (read_frame, "log.parquet"),
    "peer-csv": (load_and_sort, "log.csv"),
    "peer-parquet": (load_and_sort, "log.parquet"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, default=1e7)
    parser.add_argument("--readers", nargs="+", choices=READERS, default=list(READERS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(write_tables, Path(folder), int(arguments.rows))
        for name in arguments.readers:
            read, file = READERS[name]
            print(f"{name}: {in_new_process(measure, read, Path(folder, file))}", flush=True)


if __name__ == "__main__":
    main()
