"""Products of 16-bit activations and a quantised weight: found in the FX graph, then raced during lowering."""
