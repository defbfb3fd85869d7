"""Hugging Face's folders and hub."""
