"""Starting ranks as processes, and seeing to it that they end."""
