"""Time and memory, beside the plain model and beside the tools that a user would otherwise use."""
