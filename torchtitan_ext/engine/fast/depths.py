"""How much the fast engine keeps at hand. The planner counts on these too, so this imports no torch."""

DISK_BUFFERS = 3  # blocks of a base on a disk: one that the device is taking, and two ahead
MICRO_BATCHES_ON_DEVICE = 3  # in layer-major accumulation: one that is computed, one that arrives and one that leaves
SPARE_GRADIENTS = 3  # blocks by which backward may get ahead of the host's early update
