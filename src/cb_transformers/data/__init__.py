"""Reading the columns of a data set, and the demo's data."""
