"""Run a test's function in a process whose CUDA driver is the emulator."""

from pipeline.workers import borrowed_worker
from targets.cuda.emulator.environment import EmulatedGpu, emulator_environment


def on_emulator(job, *arguments, **settings):
    """`job` takes a progress callback first. The process is shared with other tests."""
    with borrowed_worker("", emulator_environment(EmulatedGpu(**settings))) as worker:
        return worker.call("emulating", f"{job.__module__}:{job.__name__}", *arguments)
