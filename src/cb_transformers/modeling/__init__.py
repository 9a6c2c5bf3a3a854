"""What a forward pass, loading and saving need: a file for each model, and the few that they share.

A model's file and those that it imports are copied beside every save. So they stay flat siblings, import each other
only as `from .name import x`, need nothing but torch and transformers, and use no private name of those.
"""
