"""The built-in table reader: from a file to a sheet of cells, to typed columns, to tensors."""
