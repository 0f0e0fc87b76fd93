"""The measurements behind docs/benchmarks.md and docs/timm.md."""
