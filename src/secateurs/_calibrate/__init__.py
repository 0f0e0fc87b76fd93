"""Per-layer statistics on the calibration examples, and the losses and roundings they give."""
