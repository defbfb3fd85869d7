"""A run on one rank: the build, the step and the loop."""
