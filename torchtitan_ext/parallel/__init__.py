"""FSDP, tensor parallel and pipeline parallel, applied to a model."""
