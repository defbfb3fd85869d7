"""Llama 2, 3 and Code Llama, and the models that share their architecture."""
