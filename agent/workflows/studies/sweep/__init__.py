"""`sweep`: one program over a grid of settings, or a search among them, with one note for all its points."""
