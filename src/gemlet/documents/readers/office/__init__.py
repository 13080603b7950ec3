"""Word processors' files, spreadsheets, presentations and e-books. `reading` is the way in."""
