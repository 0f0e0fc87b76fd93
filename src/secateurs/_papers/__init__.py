"""Published pruning criteria, schedules and training recipes, as optional extensions."""
