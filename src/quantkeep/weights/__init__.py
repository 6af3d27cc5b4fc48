"""What stored codes mean."""
