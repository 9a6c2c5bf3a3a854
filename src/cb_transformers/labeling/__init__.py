"""Proposing concepts, captioning images and scoring texts, with a cache for the slow models' answers."""
