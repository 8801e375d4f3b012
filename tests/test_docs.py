"""Every python and sh block of the docs runs, and every link between pages leads somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import pinprick_command
from helpers import shapes
from safetensors.torch import save_file

import pinprick

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL_FILE = """
from pathlib import Path
from helpers import build_net
from safetensors.torch import load_file

def load():
    net = build_net()
    net.load_state_dict(load_file(Path(__file__).with_name("model.safetensors")))
    return net.eval()
"""


def examples(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_shell(block):
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["pinprick"] and not re.search(r"[|&>$*]", line):
            outcome = pinprick_command(*words[1:])  # In this process, which has torch loaded already.
            assert outcome.status == 0, outcome.err
        elif words:
            subprocess.run(line, shell=True, check=True)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, net, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    images, labels = shapes(32, seed=1)
    Path("model.py").write_text(MODEL_FILE)
    save_file(net.state_dict(), "model.safetensors")
    np.savez("images.npz", images=(images * 255).round().byte().permute(0, 2, 3, 1).numpy(), labels=labels.numpy())
    names = {"pinprick": pinprick, "model": net, "images": images, "labels": labels, "__name__": __name__}
    for language, block in examples(page):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        else:
            run_shell(block)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
