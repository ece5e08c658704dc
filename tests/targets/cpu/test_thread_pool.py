import gc
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pipeline
from tests.support.models import random_inputs

ROOT = Path(__file__).parents[3]


def pool_threads():
    gc.collect()
    tasks = Path("/proc/self/task").iterdir()
    return {task for task in tasks if (task / "comm").read_text().strip() == "tvm-pipeline"}


def context_switches(task):
    lines = (task / "status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if "ctxt_switches" in line)


def run_with_pool(program, folder):
    (folder / "pool.cc").write_text((ROOT / "targets/cpu/thread_pool.cc").read_text() + program)
    subprocess.run(["c++", "-std=c++17", "-pthread", "pool.cc"], cwd=folder, check=True)
    return subprocess.run([folder / "a.out"], capture_output=True, text=True, timeout=120)


def test_threads_belong_to_the_model(cpu_artifact):
    before = pool_threads()
    one, four = (pipeline.load(cpu_artifact, threads=n) for n in (1, 4))
    inputs = random_inputs(one.inputs)
    alone = one.run(inputs)["y"]
    assert pool_threads() == before
    np.testing.assert_array_equal(four.run(inputs)["y"], alone)
    workers = pool_threads() - before
    assert len(workers) == 3

    switches = sum(map(context_switches, workers))
    for _ in range(20):
        four.run(inputs)
        time.sleep(0.005)
    assert sum(map(context_switches, workers)) >= switches + 20, "calls wake them, and they sleep"
    del four
    assert pool_threads() == before


def test_affinity_is_left_alone(cpu_artifact):
    allowed = os.sched_getaffinity(0)
    model = pipeline.load(cpu_artifact, threads=2)
    model.run(random_inputs(model.inputs))
    time.sleep(0.2)  # A worker may be on its way from the caller's core.
    assert os.sched_getaffinity(0) == allowed
    assert all(os.sched_getaffinity(int(task.name)) == allowed for task in pool_threads())


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
def test_a_worker_leaves_a_core_and_keeps_its_affinity(tmp_path):
    main = """int main() {
        cpu_set_t before, after;
        sched_getaffinity(0, sizeof before, &before);
        int moves = 0;
        for (int i = 0; i < 20; i++) {
            const int core = sched_getcpu();
            LeaveCore(core);
            moves += sched_getcpu() != core;
        }
        sched_getaffinity(0, sizeof after, &after);
        return !(moves > 10 && CPU_EQUAL(&before, &after));
    }"""
    assert run_with_pool(main, tmp_path).returncode == 0


def test_concurrent_calls_each_get_their_own_result(cpu_artifact):
    model = pipeline.load(cpu_artifact, threads=3)
    inputs = [random_inputs(model.inputs, 1 + seed % 4, seed) for seed in range(300)]
    expected = [model.run(each)["y"] for each in inputs]
    with ThreadPoolExecutor(6) as pool:
        for outputs, wanted in zip(pool.map(model.run, inputs), expected, strict=True):
            np.testing.assert_array_equal(outputs["y"], wanted)


def test_a_second_caller_gets_workers_while_the_first_is_busy(tmp_path):
    done = run_with_pool((ROOT / "tests/support/cpp/shared_pool.cc").read_text(), tmp_path)
    assert done.stdout == "helped 1, wrong 0\n"


def test_a_forked_child_can_use_and_drop_the_model(cpu_artifact):
    program = """
import os, sys, numpy as np, pipeline
model, inputs = pipeline.load(sys.argv[1], threads=3), {"x": np.ones((2, 1, 12, 10), "f")}
expected = model.run(inputs)["y"]
if os.fork() == 0:
    same = (model.run(inputs)["y"] == expected).all()
    del model
    os._exit(0 if same else 1)
sys.exit(os.wait()[1] != 0)
"""
    subprocess.run([sys.executable, "-c", program, cpu_artifact], check=True, timeout=60)
