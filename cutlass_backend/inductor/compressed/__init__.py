"""Products with a quantised or a 2:4 weight: how to find them in the FX graph, and how Inductor would run them."""
