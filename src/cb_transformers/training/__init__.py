"""The trainer, its recipes, and the fits that go with them."""
