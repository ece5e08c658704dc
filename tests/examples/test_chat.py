import io
import re
import runpy

from tests.support.generating import chat_model
from tests.support.manual import ROOT


def test_the_second_turn_of_a_chat_comes_partly_from_the_cache(tmp_path, monkeypatch, capsys):
    chat_model(suppressed=tuple(range(94, 260))).save(path := tmp_path / "chat.tvmp")  # Only ASCII.
    monkeypatch.setattr("sys.argv", ["chat.py", str(path)])
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nMore\n\n"))
    runpy.run_path(str(ROOT / "examples/chat.py"))
    counts = re.findall(r"\((\d+) of (\d+) tokens came", capsys.readouterr().out)
    assert counts == [("0", "20"), ("211", "243")]
