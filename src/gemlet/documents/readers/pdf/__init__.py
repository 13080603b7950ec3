"""PDF. `reading` opens the file, `page` takes each page's words from PDFium, `running` takes out headers and footers,
`layout` finds columns and tables, `flow` joins what a page break parts, and `assembly` makes the passages.
"""
