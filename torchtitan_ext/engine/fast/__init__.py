"""The fast offload engine."""
