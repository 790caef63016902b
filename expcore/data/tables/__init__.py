"""The built-in table reader: from a file to cells, to typed columns, to tensors."""
