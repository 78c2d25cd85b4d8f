"""What every DataModule shares: the base class, the loader, its workers and resume."""
