"""Runs the command in this process, and writes the files that it is given."""

import io
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest
from safetensors.torch import save_file

from pinprick.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def pinprick_command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return Outcome(stop.value.code, out.getvalue(), err.getvalue())


def write_model(folder, net, body="return net", name="model"):
    """A FILE.py whose function `load` ends in `body`, with the small network as `net`. Returns the MODEL."""
    from helpers import __file__ as helpers

    save_file(net.state_dict(), folder / f"{name}.safetensors")
    (folder / f"{name}.py").write_text(
        "import runpy, torch\nfrom pathlib import Path\nfrom safetensors.torch import load_file\n\n"
        f"def load():\n    net = runpy.run_path({helpers!r})['build_net']().eval()\n"
        f"    net.load_state_dict(load_file(Path(__file__).with_suffix('.safetensors')))\n    {body}\n"
    )
    return f"{folder / name}.py:load"
