import gc

# Before the libraries load, or their millions of objects are walked again and again.
gc.set_threshold(100_000)
