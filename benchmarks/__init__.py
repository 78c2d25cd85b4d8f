"""Side-by-side timings of the library and its peers."""
