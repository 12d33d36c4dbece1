"""Products with a quantised or a 2:4 weight: found in the FX graph, then raced during lowering."""
