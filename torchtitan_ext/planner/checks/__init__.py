"""The planner beside a real run: before it starts, as it goes, and when it runs out of memory."""
