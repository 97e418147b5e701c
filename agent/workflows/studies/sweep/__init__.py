"""`sweep`: one program over a grid of settings, with one note for all its points."""
