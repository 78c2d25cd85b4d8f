"""Several datasets of one kind as one: how they are given, read, split and drawn from."""
