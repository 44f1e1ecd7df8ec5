"""Starting ranks as processes, and making sure that they end."""
