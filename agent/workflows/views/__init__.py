"""Ways to look at runs, which the terminal, the tools and the dashboard share. None of them waits for a host."""
