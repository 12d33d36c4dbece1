// The host side of the decode kernel: one CTA for each tile, or for each that the offsets of groups might make.
#pragma once

#include "lean/entry.h"

enum { LONGEST_STEP = 128, TOKEN_PADDING = 64 };  // see prologue.cuh

// The kernel reads the strides between rows, in the MMA's frame.
static CutlassPluginStatus describe(const Weight* weight, LeanDecodeWeight* described) {
  if (weight->b.pitch * weight->b.element_bytes > UINT32_MAX) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "channels of b are over 4 GB apart");
  described->code_pitch = weight->b.pitch * weight->b.element_bytes;
  described->codes = (LeanMatrix){.data = weight->b.data, .batch_stride = weight->b.batch_pitch * weight->b.element_bytes};
  copy_to_mma_frame(described->aux, weight->aux, kernel.aux_count);
  for (int i = 0; kernel.group_size && i < kernel.aux_count; i++) {
    const int64_t pitch = weight->aux_views[i].pitch * kernel.scale_bytes;
    if (pitch > UINT32_MAX) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "groups of scales are over 4 GB apart");
    described->scale_pitches[i] = pitch;
  }
  return CUTLASS_PLUGIN_OK;
}

// The shared memory that the tokens and the norm's weight take. kernels/sm80/decode.py has the same sum.
static CutlassPluginStatus place_tokens(const CutlassPluginArgs* args, const Module* module, LeanPrologueParams* prologue, int* shared_bytes) {
  const int64_t token_bytes = ceil_div(args->k, LONGEST_STEP) * LONGEST_STEP * kernel.a_bytes + TOKEN_PADDING;
  const int64_t bytes = ((args->m < kernel.tile_cols ? args->m : kernel.tile_cols) + kernel.has_norm_weight) * token_bytes;
  if (bytes > module->most_token_bytes) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "the tokens do not fit in shared memory");
  prologue->token_bytes = token_bytes, *shared_bytes = bytes;
  return CUTLASS_PLUGIN_OK;
}

// The CTAs along a part's N. Each repeats a prologue, so then no more are launched than the GPU holds at once.
static int64_t ctas_down(const CutlassPluginArgs* args, const Module* module, const LeanDecodeParams* part) {
  const int64_t tiles = ceil_div(part->rows, kernel.tile_rows);
  const int64_t share = (int64_t)module->resident_clusters * kernel.ctas_per_sm * part->rows / args->n / part->tiles_across;
  return !kernel.has_fused_prologue || tiles <= share ? tiles : share ? share : 1;
}

static CutlassPluginStatus launch_in_context(const CutlassPluginArgs* args, const Operands* parts, const Module* module) {
  struct {
    LeanDecodeParams all[kParts];
    LeanRouting routing;
    LeanPrologueParams prologue;
  } params;  // a DecodeParts
  LeanDecodeParams* all = params.all;
  params.routing = kHasGroups ? parts->routing : (LeanRouting){};
  if (kHasGroups) TRY(count_group_tiles(&params.routing, args->n, kernel.tile_cols, kernel.tile_rows));
  int shared_bytes = 0;
  params.prologue = parts->prologue;
  if (kernel.has_fused_prologue) TRY(place_tokens(args, module, &params.prologue, &shared_bytes));
  int64_t tiles = 0;
  for (int p = 0; p < kParts; p++) {
    const Operands* part = &parts[p];
    all[p] = (LeanDecodeParams){.rows = part->n, .cols = args->m, .depth = args->k, .first_cta = tiles,
                                .tiles_across = ceil_div(args->m, kernel.tile_cols),
                                .activations = {.data = part->a.data, .col_stride = part->a.pitch}};
    for (int i = 0; i < kWeights; i++) TRY(describe(&part->weights[i], &all[p].weights[i]));
    copy_to_mma_frame(all[p].inputs, part->inputs, kernel.inputs);
    copy_to_mma_frame(all[p].outs, part->outs, kOutputs);
    const int64_t down = ctas_down(args, module, &all[p]);
    all[p].row_step = down * kernel.tile_rows;
    tiles += down * (kHasGroups ? params.routing.most_token_tiles : all[p].tiles_across);
    if (tiles > INT32_MAX) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "the output has too many tiles");
  }
  return enqueue(args, parts, module, tiles, shared_bytes, true, &params);
}
