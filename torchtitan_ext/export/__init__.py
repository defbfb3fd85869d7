"""What a run has made, in the formats of other tools."""

from torchtitan_ext.export.huggingface import export_checkpoint

__all__ = ["export_checkpoint"]
