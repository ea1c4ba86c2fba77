"""Reading users' files, and writing rows."""
