"""The user's model, batches and options, turned into one way to call the model."""
