"""The part that runs on hosts: Python 3.9 and its standard library, sent on each connection."""
