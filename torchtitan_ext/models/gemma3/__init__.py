"""Gemma 3's language models."""
