// The host side of a lean sm90 kernel: describe the operands to TMA.
#pragma once

#include "lean/sm90/schedule.h"

enum { LONG_LINE_BYTES = 8192 };

typedef enum { OPERAND, SIDE, SLAB } Role;

// A swizzled box is swizzled across its whole width. TMA rounds fp32 operands to TF32, which WGMMA would truncate.
static CutlassPluginStatus encode(LeanTensorMap* map, Role role, Lines view, int64_t batches, LeanBox box) {
  const bool swizzled = role != SIDE;
  const int box_bytes = box.width * view.element_bytes;
  const CUtensorMapSwizzle swizzle = !swizzled || box_bytes == 16 ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : box_bytes == 128           ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_bytes == 64            ? CU_TENSOR_MAP_SWIZZLE_64B
                                                                  : CU_TENSOR_MAP_SWIZZLE_32B;
  const CUtensorMapDataType type = view.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : view.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : role == OPERAND         ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                                             : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  // Fetching ahead along a line delays the first stage, which only a long line pays back.
  const CUtensorMapL2promotion promotion =
      swizzled && view.width * view.element_bytes >= LONG_LINE_BYTES ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                                     : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  const cuuint64_t extents[] = {view.width, view.lines, view.batch_pitch ? batches : 1};
  const cuuint64_t pitch[] = {view.pitch * view.element_bytes, (view.batch_pitch ? view.batch_pitch : view.pitch) * view.element_bytes};
  const cuuint32_t box_extents[] = {box.width, box.lines, 1}, dense[] = {1, 1, 1};
  TRY_DRIVER(cuTensorMapEncodeTiled, (CUtensorMap*)map, type, 2 + kIsBatched, view.data, extents,
             pitch, box_extents, dense, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return CUTLASS_PLUGIN_OK;
}

static CutlassPluginStatus map_operands(LeanParams* params, const Operands* part, int64_t m) {
  // TMA is slow to fill lines beyond the edge with zeros. When M is less than one tile, leave them
  // out: whatever shared memory holds there reaches only rows of the output that do not exist.
  LeanBox a_box = kernel.a_box;
  const int tile_m = kernel.swapped ? kernel.tile_cols : kernel.tile_rows;
  if (kernel.a_is_k_major && a_box.lines == tile_m && m < tile_m) a_box.lines = m;
  const int a_lines = tile_m - (kernel.a_box.lines - a_box.lines), b_lines = kernel.tile_rows + kernel.tile_cols - tile_m;
  params->stage_bytes = (a_lines * 8 * kernel.a_bytes + b_lines * kernel.b_bits / (1 + kernel.is_sparse)) * kernel.tile_depth / 8;
  params->a_varies = part->a.batch_pitch != 0, params->b_varies = part->weights[0].b.batch_pitch != 0;
  TRY(encode(&params->a_map, OPERAND, part->a, params->batches, a_box));

  for (int w = 0; w < kWeights; w++) {
    const Weight* weight = &part->weights[w];
    copy_to_mma_frame(params->sides[w], weight->sides, kernel.sides);
    TRY(encode(&params->b_maps[w], OPERAND, weight->b, params->batches, kernel.b_box));
    for (int i = 0; kernel.group_size && i < kernel.sides; i++) {
      TRY(encode(&params->side_maps[w][i], SIDE, weight->side_lines[i], 1, kernel.side_box));
      params->stage_bytes += kernel.side_box.width * kernel.side_box.lines * kernel.side_bytes;
    }
  }
  if (kernel.is_sparse) {
    const Lines metadata = part->weights[0].side_lines[0];
    params->last_atom = metadata.lines - 1;
    // A tile taller than the weight leaves stale metadata to rows that do not exist, which only garbles those.
    params->atom_bytes = metadata.width < kernel.tile_rows * ATOM_ROW_BYTES ? metadata.width : kernel.tile_rows * ATOM_ROW_BYTES;
    params->stage_bytes += ceil_div(kernel.tile_depth, ATOM_DEPTH) * params->atom_bytes;
  }
  return CUTLASS_PLUGIN_OK;
}

// Whether every tile of an [M, N] matrix starts and ends on 16 bytes.
static bool is_aligned(Lines view) { return !obstacle(view) && view.width * view.element_bytes % ALIGNMENT == 0; }

static CutlassPluginStatus map_epilogue(LeanParams* params, const Operands* part, int64_t m) {
  copy_to_mma_frame(params->inputs, part->inputs, kernel.inputs);
  copy_to_mma_frame(params->outs, part->outs, kOutputs);
  for (int i = 0; i < kernel.inputs; i++)  // only readers of 16-bit matrices ask
    params->inputs_are_aligned |= is_aligned(lines_of(part->inputs[i], m, part->n, true, 2)) << i;
  if (kDelivered >= 0 && params->inputs_are_aligned >> kDelivered & 1) {
    const Lines input = lines_of(part->inputs[kDelivered], m, part->n, true, 2);
    params->delivered_is_mapped = true, params->delivered_varies = input.batch_pitch != 0;
    TRY(encode(&params->delivered_map, SLAB, input, params->batches, kernel.delivered_box));
  }
  for (int i = 0; i < kOutputs; i++) {
    const Lines out = lines_of(part->outs[i], m, part->n, true, kernel.out_bytes[i]);
    params->out_is_mapped[i] = is_aligned(out) && (out.batch_pitch || params->batches == 1);
    if (params->out_is_mapped[i]) TRY(encode(&params->out_maps[i], SLAB, out, params->batches, kernel.out_boxes[i]));
  }
  return CUTLASS_PLUGIN_OK;
}

static CutlassPluginStatus launch_in_context(const CutlassPluginArgs* args, const Operands* parts, const Module* module) {
  const int64_t batches = kIsBatched ? args->batches : 1;
  if (batches < 0 || batches > CUTLASS_PLUGIN_MAX_EXTENT) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "there are too many batches");
  LeanParams all[kParts];
  for (int p = 0; p < kParts; p++) {
    const int64_t n = parts[p].n;
    all[p] = (LeanParams){.rows = kernel.swapped ? n : args->m, .cols = kernel.swapped ? args->m : n, .batches = batches};
    TRY(map_operands(&all[p], &parts[p], args->m));
    TRY(map_epilogue(&all[p], &parts[p], args->m));
    TRY(divide_into_tiles(&all[p], args->k));
  }
  return enqueue(args, module, deal_clusters(all, module->resident_clusters), all);
}
