"""`etsuite explain` as a user runs it, and the folder of --dump."""

import difflib
import json
import subprocess
import sys

import pytest

from etsuite.explain.culprit.dump import Dump
from etsuite.flow.registry import UsageError

MODEL = """
import torch

print("this must not reach the JSON")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 4, 3)

    def forward(self, x):
        y = self.conv(x).relu()
        return torch.cat([y, y - 5], 1), x.atan2(x + 1)


def case():
    return Model(), (torch.randn(1, 3, 6, 6),)
"""


def test_it_explains_a_users_file_and_dumps_its_graphs(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    arguments = ["explain", "model.py:case", "--flow", "arm_ethos_u55", "--json", "--dump", "out"]
    command = [sys.executable, "-c", "from etsuite.cli import main; main()", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    found = json.loads(done.stdout)
    assert (done.returncode, found["verdict"]) == (1, "mismatch")
    assert (found["culprit"]["name"], found["culprit"]["confirmed"]) == ("RewriteConvPass", False)
    assert (found["node"]["module"], found["node"]["code"]) == ("conv", "y = self.conv(x).relu()")
    assert "conv" in [layer["module"] for layer in found["layers"]]
    assert [entry["op"] for entry in found["left_on_cpu"]] == ["aten.atan2.default"]
    assert "starting arm_ethos_u55" in done.stderr

    folder = tmp_path / "out"
    assert (folder / "delegate0.tosa").read_bytes()[4:8] == b"TOSA"
    assert "Network summary" in (folder / "delegate0.log").read_text()
    graphs = sorted(folder.glob("*-delegate0-*.txt"))
    at = next(at for at, path in enumerate(graphs) if path.stem.endswith("FuseQuantizedActivationPass"))
    before, after = (path.read_text().splitlines() for path in graphs[at - 1 : at + 1])
    changed = [
        line[0] + line.split(" = ")[1].partition("(")[0] for line in difflib.ndiff(before, after) if line[0] in "+-"
    ]
    quantize = "quantized_decomposed.quantize_per_tensor.default"
    assert changed == ["-aten.relu.default", f"-{quantize}", f"+{quantize}"]


def test_a_second_dump_replaces_the_first(tmp_path):
    Dump(tmp_path / "out").write("000-old.txt", b"old")
    second = Dump(tmp_path / "out")
    assert (tmp_path / "out" / "000-old.txt").exists()
    second.write("000-../<new>.txt", b"new")
    assert [path.name for path in (tmp_path / "out").glob("0*")] == ["000-.._new_.txt"]


def test_a_folder_with_other_files_is_refused_and_left_alone(tmp_path):
    Dump(tmp_path).write("000-graph.txt", b"graph")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match=r"holds notes\.txt, which explain did not write"):
        Dump(tmp_path)
    with pytest.raises(UsageError, match="that is a file"):
        Dump(tmp_path / "notes.txt")
    assert [(tmp_path / name).read_text() for name in ("000-graph.txt", "notes.txt")] == ["graph", "mine"]
