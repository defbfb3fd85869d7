"""Folders whose weights are already quantised: what config.json says of them, and a module for each format."""
