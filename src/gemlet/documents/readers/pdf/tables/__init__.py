"""Tables on a page: `ruled` reads those whose cells are drawn, and `aligned` those whose cells only line up."""
