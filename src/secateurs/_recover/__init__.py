"""Better weights for a cut model, from the original and some data."""
