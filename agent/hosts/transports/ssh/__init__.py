"""Hosts over SSH, through asyncssh or the system's ssh. `transport.py` chooses between the two."""
