"""The report's figures of quality: the verdict, and the harm to classes, groups and examples."""
