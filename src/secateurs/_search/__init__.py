"""Finding the config that meets a budget. It knows no method and no kind of model."""
