"""Reading what a trained model decides, and how well."""
