"""The extensions that ship with the package."""

from torchtitan_ext.extensions.activation_checkpoint import ActivationCheckpoint
from torchtitan_ext.extensions.compile import Compile
from torchtitan_ext.extensions.dpo import DPO
from torchtitan_ext.extensions.float8 import Float8
from torchtitan_ext.extensions.lora import LoRA
from torchtitan_ext.extensions.moe import MixtureOfExperts
from torchtitan_ext.extensions.offload import CPUOffload
from torchtitan_ext.extensions.tiling import Tiling

BUILT_IN = (CPUOffload, LoRA, Float8, Tiling, ActivationCheckpoint, Compile, DPO, MixtureOfExperts)
