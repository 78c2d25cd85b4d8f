"""Keep collectives exact when ranks hold different numbers of samples."""
