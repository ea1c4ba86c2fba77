"""Starting and supervising local workers."""
