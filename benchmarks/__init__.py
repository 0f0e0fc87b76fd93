"""The measurements behind the tables of docs/benchmarks.md, docs/deployment.md and docs/timm.md."""
