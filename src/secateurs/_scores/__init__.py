"""How much each group loses at each width, and in which order its units should go."""
