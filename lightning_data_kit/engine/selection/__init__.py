"""Which samples a DataModule has: its sources, how they are split, and how training draws from them."""
