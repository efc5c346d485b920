"""Read a user's own tables and folders, and check them."""
