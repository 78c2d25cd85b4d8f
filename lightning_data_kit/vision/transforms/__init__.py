"""From a decoded sample to one of the output's size: `Augment`, mosaics, and other libraries' transforms."""
