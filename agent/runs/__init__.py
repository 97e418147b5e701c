"""Takes one run from a request to a stored result: prepare, upload, start, follow, download."""
