// The host side of the decode kernel: one CTA for each tile.
#pragma once

#include "lean/entry.h"

static CutlassPluginStatus launch_in_context(const CutlassPluginArgs* args, const Operands* operands, const Module* module) {
  LeanDecodeParams params = {.rows = args->n, .cols = args->m, .depth = args->k,
                             .tiles_across = ceil_div(args->m, kernel.tile_cols),
                             .activations = in_mma_frame(args->operands[0]),
                             .codes = in_mma_frame(args->operands[1]),
                             .out = in_mma_frame(args->out)};
  copy_sides_and_inputs(args, params.sides, params.inputs);
  for (int i = 0; kernel.group_size && i < kernel.sides; i++) {
    const int64_t pitch = operands->sides[i].pitch * kernel.side_bytes;
    if (pitch > UINT32_MAX) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "groups of scales are over 4 GB apart");
    params.side_pitches[i] = pitch;
  }
  const int64_t tiles = ceil_div(args->n, kernel.tile_rows) * params.tiles_across;
  if (tiles > INT32_MAX) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "the output has too many tiles");
  return enqueue(args, module, tiles, &params);
}
