"""The runtimes that build, run and time models, behind the interface in `protocol.py`."""
