"""Check each of this pack's models on the GPU, and time it beside PyTorch.

It exits with 1 if a result is wrong or a step fails, and with 3 if the machine does not suit.
"""

import argparse
import dataclasses
import json
import os
import platform
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from hardware_check.contents import PYTHON, RUNTIME, TOLERANCES, Build, read_builds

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


def parse_arguments(builds: Sequence[Build]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    networks = list(dict.fromkeys(build.network for build in builds))
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("hardware-check"), help="a folder"
    )
    parser.add_argument("--models", nargs="+", choices=networks, default=networks)
    parser.add_argument("--precision", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for each build")
    return parser.parse_args()


def builds_for(builds: Sequence[Build], architecture: int) -> list[Build]:
    """Those of the latest target that the GPU can run."""
    usable = [build for build in builds if build.oldest_architecture <= architecture]
    latest = max(usable, key=lambda build: build.oldest_architecture, default=None)
    return [build for build in usable if latest and build.target == latest.target]


def trial(pack: Path, build: Build, folder: Path, timeout: float) -> dict[str, Any]:
    """In a process of its own, since a kernel's fault ends all use of the GPU in that process."""
    findings = folder / "findings.json"
    findings.write_text("{}")
    path = [str(folder / RUNTIME), str(pack), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [
        sys.executable,
        "-P",
        "-m",
        "hardware_check.trial",
        str(pack),
        build.member,
        str(findings),
    ]
    problem = None
    try:
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
        done = subprocess.run(command, env=environment, capture_output=True, timeout=timeout)
        if done.returncode:
            lines = done.stderr.decode(errors="replace").strip().splitlines()[-_LOG_LINES_KEPT:]
            problem = "\n".join([f"exit status {done.returncode}", *lines])
    except subprocess.TimeoutExpired:
        problem = f"it took over {timeout:g} s"
    row = {name: getattr(build, name) for name in ("network", "precision", "target", "families")}
    row |= {"problems": [], **json.loads(findings.read_text())}
    row["problems"] += [problem] if problem else []
    is_wrong = any(error > TOLERANCES[build.precision] for error in row.get("errors", {}).values())
    row["error"] = max(row.get("errors", {}).values(), default=None)
    row["status"] = "wrong" if is_wrong else "failed" if row["problems"] else "passed"
    return row


def _line(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def _row_line(row: dict[str, Any]) -> str:
    def cell(form: str) -> str:
        return "-" if row.get(form.strip("{}").split(":")[0]) is None else form.format(**row)

    return _line([cell(form) for form in _COLUMNS.values()])


def report(title: str, rows: Sequence[dict[str, Any]]) -> str:
    lines = [
        title,
        "",
        _line(list(_COLUMNS)),
        _line(["---"] * len(_COLUMNS)),
        *map(_row_line, rows),
    ]
    for row in rows:
        notes = [*row["problems"], *filter(None, [row.get("why_no_graph")])]
        for note in notes:
            lines += ["", f"{row['network']}, {row['precision']}:", "", "```", note, "```"]
    return "\n".join(lines) + "\n"


def _refuse(message: str, status: int) -> NoReturn:
    print("error:", message.replace("\n", "\n       "), file=sys.stderr)
    sys.exit(status)


def run(pack: Path, builds: Sequence[Build], arguments: argparse.Namespace, folder: Path) -> int:
    sys.path.insert(0, str(folder / RUNTIME))
    from pipeline.runtime.gpus import query_driver

    if not (driver := query_driver()).gpus:
        _refuse(f"{driver.problem}.\nRun the pack on a machine with a GPU.", 3)
    gpu = driver.gpus[0]
    named = f"{gpu.name} (sm_{gpu.architecture})"
    chosen = [
        build
        for build in builds_for(builds, gpu.architecture)
        if build.network in arguments.models and build.precision in arguments.precision
    ]
    if not chosen:
        remedy = "Choose other models or precisions, or pack again with --target."
        _refuse(f"the pack has no such build for {named}.\n{remedy}", 3)
    title = f"{named}, CUDA {driver.cuda_version}, builds for {chosen[0].target}."
    if gpu.is_emulated:
        title += " The emulator checks results, and measures no time."
    rows: list[dict[str, Any]] = []
    everything = {
        "gpu": dataclasses.asdict(gpu),
        "cuda": driver.cuda_version,
        "python": platform.python_version(),
        "results": rows,
    }
    for build in chosen:
        rows.append(trial(pack, build, folder, arguments.timeout))
        print(_row_line(rows[-1]), file=sys.stderr, flush=True)
        # After each build, so that a run that is cut short leaves what it found.
        (arguments.output / "results.md").write_text(report(title, rows), encoding="utf-8")
        (arguments.output / "results.json").write_text(json.dumps(everything, indent=1))
    print(report(title, rows), end="")
    return int(any(row["status"] != "passed" for row in rows))


def main() -> int:
    pack = Path(__file__).absolute().parents[1]
    with zipfile.ZipFile(pack) as archive:
        builds = read_builds(archive)
        arguments = parse_arguments(builds)
        wanted, running = archive.read(PYTHON).decode(), "{}.{}".format(*sys.version_info)
        if wanted != running:
            remedy = f"Run it with python{wanted}, or pack again with --python {running}."
            _refuse(f"the pack is for Python {wanted}, and this is {running}.\n{remedy}", 3)
        try:
            arguments.output.mkdir(parents=True, exist_ok=True)
            # Not in the system's temporary folder, where libraries may be forbidden to load.
            scratch = tempfile.TemporaryDirectory(dir=arguments.output.absolute())
        except OSError as error:
            _refuse(f"cannot write {arguments.output}: {error.strerror}.\nChoose another -o.", 2)
        with scratch as folder:
            runtime = [name for name in archive.namelist() if name.startswith(f"{RUNTIME}/")]
            archive.extractall(folder, runtime)
            return run(pack, builds, arguments, Path(folder))
