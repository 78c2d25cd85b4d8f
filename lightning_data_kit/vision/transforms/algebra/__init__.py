"""The operations under `Augment` and `fuse`, which compose before any pixel is touched.

Geometry composes into one matrix, linear color into another, and changes of single values into one lookup table. A
`Draft` collects them. Images are uint8, or float32 from 0 to 1.
"""
