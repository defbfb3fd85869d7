"""A run's memory over time, from traces of a few blocks."""
