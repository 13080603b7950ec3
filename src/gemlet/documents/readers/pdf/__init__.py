"""PDF: `reading` takes each page from PDFium, and `layout` finds its columns and tables."""
