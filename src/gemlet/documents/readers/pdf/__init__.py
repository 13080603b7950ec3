"""PDF. `reader` opens the file and makes the passages. On the way, `page` takes each page's words from PDFium,
`running_heads` takes out headers and footers, `layout` finds columns and tables, and `page_breaks` rejoins sentences
and tables that cross from one page to the next.
"""
