"""Whole jobs: one run through to its note, a study of many runs, an audit, a retraction."""
