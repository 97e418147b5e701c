"""`compare` and `run --repeat`: is that difference real?"""
