"""What touches the internals of other libraries. Each module imports its own."""
