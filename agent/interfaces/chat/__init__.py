"""`chat`: triggers, which need no model, and a conversation with Claude for everything else."""
