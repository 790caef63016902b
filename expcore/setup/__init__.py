"""Starting a project, and finding what is wrong with one."""
