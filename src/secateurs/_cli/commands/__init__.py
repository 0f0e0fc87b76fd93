"""One module a command, each with a `run` from its options to an `CommandOutput`."""
