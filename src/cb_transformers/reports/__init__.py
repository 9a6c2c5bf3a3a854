"""What a trained model decides and how well: explanations, the audit, and the pages that show them."""
