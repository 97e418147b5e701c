"""Files that are copied onto a script's path, and run inside its Python. They import nothing from the worker."""
