"""The run: its folder, its lock and its loop."""
