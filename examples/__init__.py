"""Research systems that are rebuilt and then shrunk. docs/examples.md has their results."""
