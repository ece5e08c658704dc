"""Try each build on the GPU, time it beside PyTorch, and write the report."""

import dataclasses
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.diagnostics.hardware_check.contents import TOLERANCES, Build
from pipeline.errors import DeviceError, UsageError
from pipeline.runtime.gpus import DRIVER_REMEDY, Driver, Gpu, query_driver

_OLDEST_ARCHITECTURE = 75
_LOG_LINES_KEPT = 12
_COLUMNS = {
    "Model": "{network}",
    "Precision": "{precision}",
    "Result": "{status}",
    "Error": "{error:.1e}",
    "Graph": "{graph}",
    "ms": "{ms:.3f}",
    "PyTorch, ms": "{pytorch_ms:.3f}",
    "Speed-up": "{speedup:.2f}",
    "From host arrays, ms": "{host_ms:.3f}",
}
Row = dict[str, Any]


@dataclass(frozen=True)
class Report:
    driver: Driver
    gpu: Gpu
    rows: list[Row] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(row["status"] == "passed" for row in self.rows)

    def to_json(self) -> dict[str, Any]:
        return {
            "gpu": dataclasses.asdict(self.gpu),
            "cuda": self.driver.cuda_version,
            "python": platform.python_version(),
            "results": self.rows,
        }

    def markdown(self) -> str:
        header = [_line(list(_COLUMNS)), _line(["---"] * len(_COLUMNS))]
        table = (_row_line(each) for row in self.rows for each in _table_rows(row))
        lines = [self._title(), "", *header, *table]
        for row in self.rows:
            for note in [*row["problems"], *filter(None, [row.get("why_no_graph")])]:
                lines += ["", f"{row['network']}, {row['precision']}:", "", "```", note, "```"]
        return "\n".join(lines) + "\n"

    def _title(self) -> str:
        def first(key: str) -> Any:
            return next((row[key] for row in self.rows if key in row), None)

        gpu, tools, torch = self.gpu, first("versions") or {}, first("pytorch")
        facts = [f"{gpu.name} (sm_{gpu.architecture})", f"CUDA {self.driver.cuda_version}"]
        facts += [f"{name} {tools[name]}" for name in ("tvm-pipeline", "ptxas") if name in tools]
        facts += [f"PyTorch {torch['torch']}"] if torch else []
        title = f"{', '.join(facts)}, builds for {first('target')}."
        if gpu.is_emulated:
            return f"{title} The emulator checks results, and measures no time."
        return title if torch else f"{title} Most timings need a CUDA build of PyTorch."


def find_gpu(index: int) -> tuple[Driver, Gpu]:
    if not (driver := query_driver()).gpus:
        raise DeviceError(f"{driver.problem}.\nRun the hardware check on a machine with a GPU.")
    if driver.is_too_old:
        raise DeviceError(f"the NVIDIA driver is for CUDA {driver.cuda_version}.\n{DRIVER_REMEDY}")
    if index >= len(driver.gpus):
        raise DeviceError(f"there is no cuda:{index}.\nThe driver finds {len(driver.gpus)} GPUs.")
    if (gpu := driver.gpus[index]).architecture < _OLDEST_ARCHITECTURE:
        raise DeviceError(f"{gpu.name} is too old.\nUse sm_{_OLDEST_ARCHITECTURE} or later.")
    return driver, gpu


def writable_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror}.\nChoose another -o.") from error


def try_builds(
    pack: Path,
    builds: Sequence[Build],
    report: Report,
    output: Path,
    timeout: float,
    progress: Callable[[str], None],
) -> Report:
    for build in builds:
        progress(f"trying {build.network} in {build.mode}")
        report.rows.append(_tried(pack, build, report.gpu, timeout))
        # After each build, so that a run that is cut short leaves what it found.
        (output / "results.md").write_text(report.markdown(), encoding="utf-8")
        (output / "results.json").write_text(json.dumps(report.to_json(), indent=1))
    return report


def _tried(pack: Path, build: Build, gpu: Gpu, timeout: float) -> Row:
    """Tries a build in its own process, since a kernel's fault ends that process's use of CUDA."""
    path = [str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment, problem = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}, None
    with tempfile.TemporaryDirectory(prefix="tvm-pipeline-") as folder:
        (findings := Path(folder, "findings.json")).write_text("{}")
        command = [sys.executable, "-P", "-m", "pipeline.diagnostics.hardware_check.trial"]
        command += [str(pack), build.name, str(findings), f"cuda:{gpu.index}"]
        try:
            done = subprocess.run(command, env=environment, capture_output=True, timeout=timeout)
            if done.returncode:
                lines = done.stderr.decode(errors="replace").strip().splitlines()[-_LOG_LINES_KEPT:]
                problem = "\n".join([f"exit status {done.returncode}", *lines])
        except subprocess.TimeoutExpired:
            problem = f"it took over {timeout:g} s"
        row = {name: getattr(build, name) for name in ("network", "target", "families")}
        row |= {"precision": build.mode, "problems": [], **json.loads(findings.read_text())}
    row["problems"] += [problem] if problem else []
    is_wrong = any(error > TOLERANCES[build.precision] for error in row.get("errors", {}).values())
    row["error"] = max(row.get("errors", {}).values(), default=None)
    row["status"] = "wrong" if is_wrong else "failed" if row["problems"] else "passed"
    return row


def _table_rows(row: Row) -> Iterator[Row]:
    yield row
    if theirs := row.get("defaults_ms"):
        precision = f"{row['precision']}, against PyTorch's defaults"
        yield row | {"precision": precision, "pytorch_ms": theirs, "speedup": theirs / row["ms"]}


def _line(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def _row_line(row: Row) -> str:
    def cell(form: str) -> str:
        return "-" if row.get(form.strip("{}").split(":")[0]) is None else form.format(**row)

    return _line([cell(form) for form in _COLUMNS.values()])
