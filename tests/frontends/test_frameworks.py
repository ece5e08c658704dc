import pytest

import pipeline
from frontends.frameworks import upgrade_for
from pipeline.diagnostics import doctor


@pytest.mark.parametrize(
    ("version", "is_too_old"),
    [("2.9.1+cu128", True), ("2.10.0", True), ("2.11.0a0+git1f2e", False), ("2.16.0", False)],
)
def test_versions_compare_as_numbers_and_a_vendor_s_prerelease_counts(version, is_too_old):
    assert bool(upgrade_for("torch", version)) == is_too_old


def test_a_pytorch_that_would_export_wrongly_is_refused(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch, "__version__", "2.10.0")
    with pytest.raises(pipeline.MachineError, match=r"later torch than 2.10.0.\n.*torch>=2.11"):
        pipeline.export(torch.nn.ReLU(), example_inputs=torch.ones(2))


def test_doctor_names_it_too(monkeypatch):
    monkeypatch.setattr(doctor, "_version", lambda _: "2.10.0")
    finding = doctor._extra("torch", ("torch", "onnxscript"))
    assert finding.detail == "torch 2.10.0 is too old"
    assert "torch>=2.11" in finding.remedy
