"""What those numbers say about the metric, each class, each group and each example."""
