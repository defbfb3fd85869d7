"""Train and fine-tune language models on GPUs that are too small for them."""

from torchtitan_ext.compat import importer as _importer

_importer.install()
