"""The checks of what ranks compute and hold, beyond their calls."""
