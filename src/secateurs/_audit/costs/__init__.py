"""What each of two models costs."""
