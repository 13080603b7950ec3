"""Word processors' files, spreadsheets, presentations and e-books. `reader` is the way in."""
