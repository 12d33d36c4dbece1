// The host side of the decode kernel: one CTA for each tile, or for each that the offsets of groups might make.
#pragma once

#include "lean/entry.h"

// The kernel reads the strides between rows, in the MMA's frame.
static CutlassPluginStatus describe(const Weight* weight, LeanDecodeWeight* described) {
  described->codes = (LeanMatrix){.data = weight->b.data, .row_stride = weight->b.pitch * weight->b.element_bytes,
                                  .batch_stride = weight->b.batch_pitch * weight->b.element_bytes};
  copy_to_mma_frame(described->aux, weight->aux, kernel.aux_count);
  for (int i = 0; kernel.group_size && i < kernel.aux_count; i++) {
    const int64_t pitch = weight->aux_views[i].pitch * kernel.scale_bytes;
    if (pitch > UINT32_MAX) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "groups of scales are over 4 GB apart");
    described->scale_pitches[i] = pitch;
  }
  return CUTLASS_PLUGIN_OK;
}

static CutlassPluginStatus launch_in_context(const CutlassPluginArgs* args, const Operands* parts, const Module* module) {
  struct {
    LeanDecodeParams all[kParts];
    LeanRouting routing;
  } params;  // a DecodeParts
  LeanDecodeParams* all = params.all;
  params.routing = kHasGroups ? parts->routing : (LeanRouting){};
  if (kHasGroups) TRY(count_group_tiles(&params.routing, args->n, kernel.tile_cols, kernel.tile_rows));
  int64_t tiles = 0;
  for (int p = 0; p < kParts; p++) {
    const Operands* part = &parts[p];
    all[p] = (LeanDecodeParams){.rows = part->n, .cols = args->m, .depth = args->k, .first_cta = tiles,
                                .tiles_across = ceil_div(args->m, kernel.tile_cols),
                                .activations = {.data = part->a.data, .col_stride = part->a.pitch}};
    for (int i = 0; i < kWeights; i++) TRY(describe(&part->weights[i], &all[p].weights[i]));
    copy_to_mma_frame(all[p].inputs, part->inputs, kernel.inputs);
    copy_to_mma_frame(all[p].outs, part->outs, kOutputs);
    tiles += ceil_div(part->n, kernel.tile_rows) * (kHasGroups ? params.routing.most_token_tiles : all[p].tiles_across);
    if (tiles > INT32_MAX) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "the output has too many tiles");
  }
  return enqueue(args, module, tiles, &params);
}
