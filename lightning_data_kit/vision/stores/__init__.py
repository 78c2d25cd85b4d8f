"""One file for each `Store` of images."""
