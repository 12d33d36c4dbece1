"""GEMMs with the pointwise ops that follow them: found in the FX graph, then raced during lowering."""
