"""Long sampling runs to disk, which survive a kill and share out among processes."""
