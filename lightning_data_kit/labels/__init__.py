"""Labels for every kind of data: their spelling, class lists, ``label_map``, and telling the task."""
