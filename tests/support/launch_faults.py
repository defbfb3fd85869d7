"""An outside extension that makes something go wrong on the last rank."""

import os
import signal
from typing import Literal

from torchtitan_ext.extension import Extension, option


class Fault(Extension):
    kind: Literal["crash", "kill", "nan"] = option("fault.kind", "crash", "What happens once step 2 is done.")

    def contribute(self, policies, job):
        if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            actions = iter([lambda: None, {"crash": crash, "kill": kill, "nan": spoil_the_next_forward}[self.kind]])
            policies.after_step.append(lambda model: next(actions, lambda: None)())


def crash():
    raise ZeroDivisionError("planted in the last rank")


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def spoil_the_next_forward():
    import torch

    def spoil(module, inputs, output):
        if isinstance(module, torch.nn.Linear):
            hook.remove()
            return output + torch.nan
        return None

    hook = torch.nn.modules.module.register_module_forward_hook(spoil)
