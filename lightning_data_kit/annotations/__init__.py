"""Annotation files: a reader for each format, and the join of what they give with the images."""
