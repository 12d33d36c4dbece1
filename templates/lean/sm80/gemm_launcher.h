// The host side of the cp.async kernel: one CTA for each tile, or for each that the offsets of groups might make.
#pragma once

#include "lean/entry.h"

static LeanPitched for_device(Pitched view) {
  return (LeanPitched){view.data, view.pitch * view.element_bytes, view.width, view.height};
}

// The parameters of one GEMM, among those that are fused horizontally.
static CutlassPluginStatus describe(const CutlassPluginArgs* args, const Operands* part, const Module* module, LeanAsyncParams* params) {
  const Weight *weight = part->weights, *second = &weight[kWeights - 1];
  *params = (LeanAsyncParams){.rows = part->n, .cols = args->m, .k_tiles = ceil_div(args->k, kernel.tile_depth),
                              .tiles_down = ceil_div(part->n, kernel.tile_rows / kWeights),
                              .tiles_across = ceil_div(args->m, kernel.tile_cols),
                              .out_is_aligned = !why_unreadable(pitched_view(part->outs[0], args->m, part->n, true, kernel.out_bytes[0])),
                              .weight = for_device(weight->b), .second_weight = for_device(second->b),
                              .activations = for_device(part->a)};
  if (kHasGroups) {
    params->routing = part->routing;
    TRY(count_group_tiles(&params->routing, part->n, kernel.tile_cols, kernel.tile_rows / kWeights));
    params->tiles_across = params->routing.most_token_tiles;
    for (int i = 0; i < kWeights; i++) params->group_pitches[i] = weight[i].b.batch_pitch * weight[i].b.element_bytes;
  }
  params->raster_group = raster_group_height(params->tiles_down, module->resident_clusters, kernel.tile_rows, kernel.tile_cols);
  copy_to_mma_frame(&params->out, part->outs, 1);
  copy_to_mma_frame(params->aux, weight->aux, kernel.aux_count);
  copy_to_mma_frame(params->second_aux, second->aux, kernel.aux_count);
  copy_to_mma_frame(params->inputs, part->inputs, kernel.inputs);
  for (int i = 0; (kernel.is_sparse || kernel.group_size) && i < kernel.aux_count; i++) {
    params->aux_views[i] = for_device(weight->aux_views[i]);
    params->second_aux_views[i] = for_device(second->aux_views[i]);
  }
  return CUTLASS_PLUGIN_OK;
}

static CutlassPluginStatus launch_in_context(const CutlassPluginArgs* args, const Operands* parts, const Module* module) {
  LeanAsyncParams all[kParts];
  int64_t tiles = 0;
  for (int p = 0; p < kParts; p++) {
    TRY(describe(args, &parts[p], module, &all[p]));
    all[p].first_cta = tiles;
    tiles += (int64_t)all[p].tiles_down * all[p].tiles_across;
    if (tiles > INT32_MAX) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "the output has too many tiles");
  }
  return enqueue(args, parts, module, tiles, 0, true, all);
}
