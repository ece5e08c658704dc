"""What `run` does. A bundle's run.py does the same, so nothing here needs the compiler."""

import dataclasses
import functools
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from pipeline.cli import console
from pipeline.cli.answers import JsonResults, answer_lines, answer_object
from pipeline.cli.overflow_warning import warn_of_overflow
from pipeline.data.input_files import InputFiles, Runs, with_inputs
from pipeline.data.label_files import labels_for, read_class_names
from pipeline.data.output_files import (
    PLACEHOLDER,
    check_output_path,
    paths_for_each,
    stacking,
    write_outputs,
)
from pipeline.errors import InputError, UsageError
from pipeline.runtime.format.files import check_none_is_read
from pipeline.runtime.format.generation import refuse_generation
from pipeline.runtime.format.processing import Processing
from pipeline.runtime.model import Model, artifact_of
from pipeline.runtime.processing.batching import BatchRunner, Job, Outcome
from pipeline.runtime.processing.predicting import check_top, name_of, prediction_of
from pipeline.runtime.processing.samples import Sample
from pipeline.runtime.processing.text import Text, TextEncoder


@dataclass(frozen=True)
class RunRequest:
    """The command's flags. `pairs` are the second parts of the `texts`."""

    artifact: Path
    files: InputFiles
    texts: Sequence[str]
    pairs: Sequence[str]
    truncate: bool
    labels: Path | None
    top: int
    batch_size: int | None
    output: Path | None
    as_json: bool


def run_and_report(model: Model, request: RunRequest) -> int:
    """Returns the exit code, which is not 0 if any of several inputs failed."""
    refuse_generation(artifact_of(model).manifest.generation, "`run`")
    check_top(request.top)
    if model.inputs and not (request.files.entries or request.texts):
        raise _nothing_given(model)
    if request.output:
        check_output_path(request.output, [spec.name for spec in model.outputs])
    processing = _processing(model, request)
    runs, texts = request.files.runs(model.inputs, processing), _texts(request)
    encoder = TextEncoder(model.inputs, processing) if texts else None
    if encoder and len(texts) > 1 and not request.files.entries:
        loads = (functools.partial(encoder.sample, [text], request.truncate) for text in texts)
        runs, encoder = Runs([*map(Job, map(name_of, texts), loads)], []), None
    # Beside a picture, as for CLIP, the texts are one batch.
    words = encoder.sample(texts, request.truncate) if encoder else Sample({})
    if runs is None:
        sample = with_inputs(request.files.sample(model.inputs, processing), words)
        _run_once(model, request, processing, sample)
        return 0
    jobs = [Job(job.name, functools.partial(_with_words, job, words)) for job in runs.jobs]
    return _run_each(model, request, processing, Runs(jobs, runs.skipped))


def _with_words(job: Job, words: Sample) -> Sample:
    return with_inputs(job.load(), words)


def _nothing_given(model: Model) -> UsageError:
    takes_text = artifact_of(model).manifest.processing.tokenizer is not None
    remedy = "text with --text, or a .npz" if takes_text else "a .npz, a .npy or a picture"
    takes = ", ".join(map(str, model.inputs))
    return UsageError(f"the model takes {takes}.\nGive {remedy} with --inputs.")


def _processing(model: Model, request: RunRequest) -> Processing:
    declared = artifact_of(model).manifest.processing
    if request.labels is None:
        return declared
    labels = labels_for(read_class_names(request.labels), model.outputs, declared.labels)
    if labels.output is None:
        raise UsageError(
            "--labels is for a classifier, and no output of this model has one score for each "
            "class.\nLeave it out."
        )
    return dataclasses.replace(declared, labels=labels)


def _texts(request: RunRequest) -> list[Text]:
    texts, pairs = request.texts, request.pairs
    if not pairs:
        return [*texts]
    if len(texts) not in (1, len(pairs)):
        raise UsageError(
            f"there are {len(texts)} of --text and {len(pairs)} of --text-pair.\n"
            "Give one --text for all the pairs, or one for each."
        )
    return [(texts[position % len(texts)], pair) for position, pair in enumerate(pairs)]


def _destinations(request: RunRequest, names: Sequence[str]) -> list[Path]:
    """One file for all the runs, or one for each. None of them is a file that a run reads."""
    if (output := request.output) is None:
        return []
    paths = [output]
    if PLACEHOLDER in str(output) and names:
        numbers = [str(number) for number in range(len(names))]
        paths = paths_for_each(output, names if request.files.entries else numbers)
    read = [request.artifact, *request.files.possible_paths(), *map(Path, names)]
    check_none_is_read(paths, [*read, *filter(None, [request.labels])])
    return paths


def _write(path: Path, outcome: Outcome, request: RunRequest, processing: Processing) -> None:
    steps = processing.pictures.overridden(request.files.normalization)
    write_outputs(path, outcome.outputs, steps, outcome.sample)


def _run_once(model: Model, request: RunRequest, processing: Processing, sample: Sample) -> None:
    name = request.files.entries[0] if request.files.entries else "0"
    path = next(iter(_destinations(request, [name])), None)
    with console.Counter(f"running on {model.device}..."):
        outcome = Outcome(name, sample, model.run(sample.inputs))
    warn_of_overflow(model, sample.inputs, outcome.outputs)
    if path:
        _write(path, outcome, request, processing)
    prediction = prediction_of(outcome, processing, request.top)
    if request.as_json:
        start = {"artifact": request.artifact, "device": model.device}
        console.print_json({**start, **answer_object(prediction), "file": path})
        return
    labelled = processing.labels.output if processing.labels else None
    lines = answer_lines(prediction, labelled, request.top)
    has_answer = any(line.startswith("    ") for line in lines)
    ending = [] if has_answer else ["Nothing was written; name a file with -o."]
    console.print_lines(
        [f"Ran on {model.device}", *lines, *([f"Wrote {path}"] if path else ending)]
    )


def _run_each(model: Model, request: RunRequest, processing: Processing, runs: Runs) -> int:
    paths, total = _destinations(request, [job.name for job in runs.jobs]), len(runs.jobs)
    is_stacked = bool(paths) and PLACEHOLDER not in str(request.output)
    outcomes = BatchRunner(model.run, model.inputs, request.batch_size).outcomes(runs.jobs)
    labelled, failed = processing.labels.output if processing.labels else None, 0
    with ExitStack() as stack:
        stacked = stack.enter_context(stacking(paths[0])) if is_stacked else None
        results = JsonResults(stack.enter_context(tempfile.TemporaryFile("w+")))
        with console.Counter(f"running {total} inputs on {model.device}...") as counter:
            for position, outcome in enumerate(outcomes):
                counter.clear()
                warn_of_overflow(model, outcome.sample.inputs, outcome.outputs)
                path = None if stacked or outcome.error or not paths else paths[position]
                if stacked:
                    stacked.add(outcome.outputs)
                elif path:
                    _write(path, outcome, request, processing)
                prediction = prediction_of(outcome, processing, request.top)
                if outcome.error:
                    failed += 1
                    _print_failure(outcome.name, outcome.error)
                if request.as_json:
                    results.add({"input": outcome.name, **answer_object(prediction), "file": path})
                elif not outcome.error:
                    lines = answer_lines(prediction, labelled, request.top)
                    console.print_lines([outcome.name.replace("\n", " "), *lines])
                counter.show(f"{position + 1} of {total}", is_last=position + 1 == total)
        written = request.output if failed < total else None
        if stacked and written:
            stacked.write(written)
        if request.as_json:
            summary = {"artifact": request.artifact, "device": model.device, "failed": failed}
            results.print(summary | {"skipped": runs.skipped, "file": written if stacked else None})
        else:
            console.print_lines(_summary(model, runs, failed, written))
    return InputError.exit_code if failed else 0


def _print_failure(name: str, error: InputError) -> None:
    shortened = name if len(name) <= 200 else f"{name[:60]}..."
    console.print_error(str(error) if name in str(error) else f"{shortened}: {error}")


def _summary(model: Model, runs: Runs, failed: int, written: Path | None) -> list[str]:
    lines = [f"Ran {len(runs.jobs) - failed} of {len(runs.jobs)} inputs on {model.device}"]
    if runs.skipped:
        lines.append(f"  skipped {len(runs.skipped)} of other kinds, such as {runs.skipped[0]}")
    return [*lines, f"Wrote {written}"] if written else lines
