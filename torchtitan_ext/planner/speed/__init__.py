"""A step's time, from counts of arithmetic and of bytes."""
