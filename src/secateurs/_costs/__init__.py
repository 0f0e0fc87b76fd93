"""What a model costs at any choice of widths, and the budget that limits those costs."""
