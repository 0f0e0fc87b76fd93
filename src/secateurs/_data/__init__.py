"""Reading and sampling the user's data, and calling a private copy of the model on it."""
