"""Following channels through each operator, to find the groups that must be cut together."""
