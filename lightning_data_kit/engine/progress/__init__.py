"""How far a run has come: positions, who counts them, and their form in a checkpoint."""
