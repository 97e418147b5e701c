"""`optimize`: tries changes to a program, and keeps only those whose gain is real."""
