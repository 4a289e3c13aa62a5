"""Long sampling runs that write to disk, resume after a kill, and can span several processes."""
