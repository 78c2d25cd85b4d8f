"""Evaluation's preprocessing for a served model, without the training data and without Lightning."""
