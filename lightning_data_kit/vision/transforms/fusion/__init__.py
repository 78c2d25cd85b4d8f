"""`fuse`: torchvision v2 and albumentations transforms, translated into the operations of a `Draft`.

The libraries still draw their own parameters. To support a transform, add a `Rule` to its library's table, and a case
to the tests that compare each rule with the library.
"""
