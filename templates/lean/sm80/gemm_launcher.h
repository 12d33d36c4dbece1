// The host side of the cp.async kernel: one CTA for each tile, or for each that the offsets of groups might make.
#pragma once

#include "lean/entry.h"

static LeanPitched for_device(Pitched view) {
  return (LeanPitched){view.data, view.pitch * view.element_bytes, view.width, view.height};
}

static CutlassPluginStatus launch_in_context(const CutlassPluginArgs* args, const Operands* operands, const Module* module) {
  const Weight* weight = operands->weights;
  LeanAsyncParams params = {.rows = args->n, .cols = args->m, .k_tiles = ceil_div(args->k, kernel.tile_depth),
                            .tiles_down = ceil_div(args->n, kernel.tile_rows),
                            .tiles_across = ceil_div(args->m, kernel.tile_cols),
                            .out_is_aligned = !why_unreadable(pitched_view(operands->outs[0], args->m, args->n, true, kernel.out_bytes[0])),
                            .weight = for_device(weight->b),
                            .activations = for_device(operands->a)};
  if (kHasGroups) {
    params.routing = operands->routing;
    TRY(count_group_tiles(&params.routing, args->n, kernel.tile_cols, kernel.tile_rows / kWeights));
    params.tiles_down = params.routing.channel_tiles, params.tiles_across = params.routing.most_token_tiles;
    const Weight* second = &weight[kWeights - 1];
    params.second_weight = for_device(second->b);
    copy_to_mma_frame(params.second_aux, second->aux, kernel.aux_count);
    for (int i = 0; kernel.group_size && i < kernel.aux_count; i++) params.second_aux_views[i] = for_device(second->aux_views[i]);
    for (int i = 0; i < kWeights; i++) params.group_pitches[i] = weight[i].b.batch_pitch * weight[i].b.element_bytes;
  }
  const int64_t tiles = (int64_t)params.tiles_down * params.tiles_across;
  if (tiles > INT32_MAX) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "the output has too many tiles");
  params.raster_group = raster_group_height(params.tiles_down, module->resident_clusters, kernel.tile_rows, kernel.tile_cols);
  copy_to_mma_frame(&params.out, operands->outs, 1);
  copy_to_mma_frame(params.aux, weight->aux, kernel.aux_count);
  copy_to_mma_frame(params.inputs, operands->inputs, kernel.inputs);
  for (int i = 0; (kernel.is_sparse || kernel.group_size) && i < kernel.aux_count; i++) params.aux_views[i] = for_device(weight->aux_views[i]);
  return enqueue(args, module, tiles, &params);
}
