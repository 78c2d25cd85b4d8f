"""Tars on a disk or at a URL: their bytes, their members, and their unpacked copies."""
