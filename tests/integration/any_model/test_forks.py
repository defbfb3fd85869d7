"""A DataLoader's forked workers beside an offloaded model."""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.any_model_loops import Net
from tests.support.ranks import on_ranks
from torchtitan_ext import UserError, offload_model
from torchtitan_ext.machine.host import return_freed_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can keep pages from a child")


def _in_a_child(function):
    """Its result, or the UserError. The child is forked as a DataLoader's worker is."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, repr(function()).encode())
        except UserError as error:
            os.write(writing, str(error).encode())
        finally:
            os._exit(0)
    os.close(writing)
    assert os.waitpid(child, 0)[1] == 0
    return os.read(reading, 4096).decode()


def _anonymous_bytes():
    (line,) = (each for each in Path("/proc/self/status").read_text().splitlines() if each.startswith("RssAnon"))
    return int(line.split()[1]) * 1024


def _fork_beside_a_model():
    torch.set_num_threads(1)
    offload_model(nn.Sequential(*Net().blocks))  # the first call imports much
    before = int(_in_a_child(_anonymous_bytes))
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1500, 1500)) for _ in range(3)))
    optimizer, state_bytes = offload_model(model, dtype=torch.float32), 16 * 3 * 1500**2

    def inherited_share():
        return_freed_memory()
        return (int(_in_a_child(_anonymous_bytes)) - before) / state_bytes

    assert inherited_share() < 0.2
    assert "taken before the fork" in _in_a_child(lambda: model[0][0].weight.sum())
    assert "taken before the fork" in _in_a_child(model.state_dict)
    assert "taken before the fork" in _in_a_child(lambda: model(torch.ones(1500)))

    optimizer.step()
    held = [model.state_dict()["1.0.weight"], model[2][0].weight.detach(), optimizer.state_dict()["state"][0]["weight"]]
    assert _in_a_child(lambda: [each[-1, -1].item() for each in held]) == repr([each[-1, -1].item() for each in held])
    held.clear()
    assert inherited_share() < 0.2


def test_a_child_inherits_only_what_the_program_holds():
    on_ranks(1, _fork_beside_a_model)
