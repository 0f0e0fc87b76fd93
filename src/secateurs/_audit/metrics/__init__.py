"""The formulas of the metrics, and the statistics that compare two models by them."""
