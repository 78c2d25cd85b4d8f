"""From a plan to batches: the loader, its workers, and the memory between them and the device."""
