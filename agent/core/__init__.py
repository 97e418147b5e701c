"""The stored records, settings, errors and secrets, and how they are read and written safely."""
