"""Tries each twin against its reference on the device at hand, and decides which a run may use."""
