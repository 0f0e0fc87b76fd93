"""Statistics of each layer on the calibration examples, and what follows from them."""
