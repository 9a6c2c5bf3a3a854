"""Users' tables, image folders and archives, and the rows and batches that are made of them."""
