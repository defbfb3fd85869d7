"""The tracing process, and the private names that planner/tracing/internals.py relies on."""

import pkgutil

import psutil
import pytest

from tests.support.planning import machine, workload
from torchtitan_ext.errors import UserError
from torchtitan_ext.planner.memory.timeline import total
from torchtitan_ext.planner.memory.tracer import Tracer
from torchtitan_ext.planner.plan import make_plan

PRIVATE = """
    torch._C:_set_only_lift_cpu_tensors torch._C:_current_autograd_node torch._C:_ForceDispatchKeyGuard
    torch._C:_dispatch_tls_local_include_set torch._C:_dispatch_tls_local_exclude_set
    torch._C:_disabled_torch_function_impl torch:Tensor._make_wrapper_subclass torch:Tensor._use_count
    torch._C:_get_dispatch_mode torch._C:_TorchDispatchModeKey.FAKE torch.utils._python_dispatch:TorchDispatchMode
    torch.utils.backend_registration:_setup_privateuseone_for_python_backend
    torch.distributed._functional_collectives:AsyncCollectiveTensor
    torch.distributed.device_mesh:DeviceMesh._get_root_mesh
    torchtitan_ext.nn.attention:packed_attention._opoverload torchtitan_ext.nn.attention:packed_attention._init_fn
    torch.distributed._tools.fake_collectives torch.testing._internal.distributed.fake_pg
"""


@pytest.mark.parametrize("name", PRIVATE.split())
def test_torch_has_what_we_reach_for(name):
    assert pkgutil.resolve_name(name) is not None


def test_a_process_that_dies_is_reported_and_reaped():
    before = set(psutil.Process().children())
    with Tracer() as tracer:
        (child,) = set(psutil.Process().children()) - before
        child.kill()
        with pytest.raises(RuntimeError, match="ended with status -9"):
            make_plan(tracer, workload({}), machine())
    assert not child.is_running()


def test_an_outside_extension_is_traced_with_the_rest(tmp_path, monkeypatch):
    (tmp_path / "ballast.py").write_text("""
from torchtitan_ext.errors import UserError
from torchtitan_ext.extension import Extension, option

class Ballast(Extension):
    size: int = option("ballast.bytes", 0)

    def contribute(self, policies, job):
        import torch
        if self.size < 0:
            raise UserError("ballast.bytes is negative")
        held = [torch.empty(self.size, dtype=torch.uint8, device=job.device)]
        policies.at_exit.append(held.clear)

        def weigh_down(model):
            for block in model.layers[5:16]:
                block.ballast = torch.nn.Parameter(torch.empty(self.size, device="meta"), requires_grad=False)

        policies.transforms["adapt"].append(weigh_down)
        policies.after_step.append(lambda model: torch.empty(100 * self.size, dtype=torch.uint8, device=job.device))
""")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    work = workload({"job.extensions": ["ballast:Ballast"], "model.n_layers": 20})
    with Tracer() as tracer:

        def at_the_end_of_the_step(size):
            plan = make_plan(tracer, work.with_settings({"ballast.bytes": size}), machine())
            return total(list(plan.device.moments.values())[-1])

        # What it holds itself, what it adds to eleven of the blocks, and what its hook takes for a moment.
        assert at_the_end_of_the_step(2 * 10**5) - at_the_end_of_the_step(10**5) == 10**5 * (1 + 11 * 4 + 100)
        with pytest.raises(UserError, match="is negative"):
            at_the_end_of_the_step(-1)
