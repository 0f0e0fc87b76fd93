"""The search for the candidate that meets a budget. Start reading at `search.py`."""
