"""Qwen3's dense models."""
