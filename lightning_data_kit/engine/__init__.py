"""What every DataModule shares: the run, the loader, its workers and resume."""
