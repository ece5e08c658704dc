import dataclasses
import inspect

import pytest

import pipeline
from pipeline.cli import flag_groups
from pipeline.settings import BuildSettings, CheckSettings, QuantizeSettings, SourceSettings


def names_in(group):
    return {field.name for field in dataclasses.fields(group)}


@pytest.mark.parametrize(
    ("flags", "settings", "others"),
    [
        (flag_groups.SourceFlags, SourceSettings, {"example_inputs", "scale", "mean", "std"}),
        (flag_groups.BuildFlags, BuildSettings, set()),
        (flag_groups.QuantizeFlags, QuantizeSettings, set()),
        (flag_groups.CheckFlags, CheckSettings, set()),
    ],
)
def test_each_keyword_has_a_flag_with_the_same_default(flags, settings, others):
    assert {name.removeprefix("no_") for name in names_in(flags)} | others == names_in(settings)
    for name, default in vars(flags()).items():
        own = getattr(settings(), name.removeprefix("no_"))
        assert (own is True) if name.startswith("no_") else default in (None, own)


def test_signatures_show_each_keyword_and_refuse_others():
    for function in (
        pipeline.compile,
        pipeline.compile_many,
        pipeline.tune,
        pipeline.bisect,
        pipeline.rebuild,
    ):
        shown = inspect.signature(function).parameters
        assert names_in(SourceSettings) | names_in(BuildSettings) <= shown.keys()
    assert inspect.signature(pipeline.compile).parameters["precision"].default == "fp32"
    assert inspect.signature(pipeline.bisect).parameters["precision"].default is None
    with pytest.raises(TypeError, match="unexpected keyword argument 'precison'"):
        pipeline.compile("model.onnx", precison="fp16")
