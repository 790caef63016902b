"""Starting from weights that earlier work left behind."""
