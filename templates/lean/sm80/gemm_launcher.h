// The host side of the cp.async kernel: one CTA for each tile.
#pragma once

#include "lean/entry.h"

static LeanLines for_device(Lines view) {
  return (LeanLines){view.data, view.pitch * view.element_bytes, view.width, view.lines};
}

static CutlassPluginStatus launch_in_context(const CutlassPluginArgs* args, const Operands* operands, const Module* module) {
  const Weight* weight = operands->weights;
  LeanAsyncParams params = {.rows = args->n, .cols = args->m, .steps = ceil_div(args->k, kernel.tile_depth),
                            .tiles_down = ceil_div(args->n, kernel.tile_rows),
                            .tiles_across = ceil_div(args->m, kernel.tile_cols),
                            .out_is_aligned = !obstacle(lines_of(operands->outs[0], args->m, args->n, true, kernel.out_bytes[0])),
                            .weight = for_device(weight->b),
                            .activations = for_device(operands->a)};
  const int64_t tiles = (int64_t)params.tiles_down * params.tiles_across;
  if (tiles > INT32_MAX) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "the output has too many tiles");
  params.band = band_height(params.tiles_down, module->resident_clusters, kernel.tile_rows, kernel.tile_cols);
  copy_to_mma_frame(&params.out, operands->outs, 1);
  copy_to_mma_frame(params.sides, weight->sides, kernel.sides);
  copy_to_mma_frame(params.inputs, operands->inputs, kernel.inputs);
  for (int i = 0; (kernel.is_sparse || kernel.group_size) && i < kernel.sides; i++) params.side_lines[i] = for_device(weight->side_lines[i]);
  return enqueue(args, module, tiles, &params);
}
