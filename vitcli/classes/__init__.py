"""What outputs mean: labels, matching by name, classes in words, scores and unknowns."""
