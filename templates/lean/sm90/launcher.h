// The host side of a lean sm90 kernel: describe the operands to TMA, and size the grid.
#pragma once

#include "lean/entry.h"

enum { LONG_LINE_BYTES = 8192, MEMORY_BOUND_M = 64 };

// A swizzled box is swizzled across its whole width.
static CutlassPluginStatus encode(LeanTensorMap* map, Lines view, LeanBox box, bool swizzled) {
  const int box_bytes = box.width * view.element_bytes;
  const CUtensorMapSwizzle swizzle = !swizzled          ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_bytes == 64  ? CU_TENSOR_MAP_SWIZZLE_64B
                                                        : CU_TENSOR_MAP_SWIZZLE_32B;
  const CUtensorMapDataType type = view.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : view.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                             : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  // Fetching ahead along a line delays the first stage, which only a long line pays back.
  const CUtensorMapL2promotion promotion =
      swizzled && view.width * view.element_bytes >= LONG_LINE_BYTES ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                                     : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  const cuuint64_t extents[] = {view.width, view.lines}, pitch[] = {view.pitch * view.element_bytes};
  const cuuint32_t box_extents[] = {box.width, box.lines}, dense[] = {1, 1};
  TRY_DRIVER(cuTensorMapEncodeTiled, (CUtensorMap*)map, type, 2, view.data, extents,
             pitch, box_extents, dense, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return CUTLASS_PLUGIN_OK;
}

// TMA is slow to fill lines beyond the edge with zeros, so a tile that would cross the edge moves back.
// Where it overlaps its neighbour, both write the same bits. Along a line, it moves by 16-byte units.
static int last_origin(int64_t extent, int tile, bool is_b) {
  const bool k_major = is_b ? kernel.b_is_k_major : kernel.a_is_k_major;
  const int element_bits = is_b ? kernel.b_bits : 8 * kernel.a_bytes;
  const int side_unit = kernel.is_sparse ? ATOM_ROWS : kernel.group_size ? ALIGNMENT / kernel.side_bytes : 1;
  const int unit = !k_major ? ALIGNMENT * 8 / element_bits : is_b ? side_unit : 1;
  return extent > tile ? ceil_div(extent - tile, unit) * unit : 0;
}

// Fills in the tile schedule, and returns how many clusters to launch.
static int schedule(LeanParams* params, int64_t depth, int resident) {
  const int height = kernel.tile_rows * kernel.cluster_rows, width = kernel.tile_cols * kernel.cluster_cols;
  params->tiles_down = ceil_div(params->rows, height);
  params->tiles_across = ceil_div(params->cols, width);
  params->last_row = last_origin(params->rows, kernel.tile_rows, kernel.swapped);
  params->last_col = last_origin(params->cols, kernel.tile_cols, !kernel.swapped);
  params->steps = ceil_div(depth, kernel.tile_depth);
  if (params->steps < kernel.splits) params->steps = kernel.splits;  // the extra steps read zeros

  // Spread the tiles evenly over the waves that they need anyway. Split-K clusters take one each.
  const int tiles = params->tiles_down * params->tiles_across;
  const int clusters = kernel.splits > 1 ? tiles : ceil_div(tiles, ceil_div(tiles, resident));

  params->band = band_height(params->tiles_down, clusters, height, width);
  params->streams_weight = (kernel.swapped ? params->tiles_across : params->tiles_down) == 1;
  params->is_memory_bound = params->streams_weight && (kernel.swapped ? params->cols : params->rows) <= MEMORY_BOUND_M;
  return clusters;
}

static CutlassPluginStatus launch_in_context(const CutlassPluginArgs* args, const Operands* operands, const Module* module) {
  LeanParams params = {.rows = kernel.swapped ? args->n : args->m,
                       .cols = kernel.swapped ? args->m : args->n,
                       .out = in_mma_frame(args->out)};
  copy_sides_and_inputs(args, params.sides, params.inputs);

  // TMA is slow to fill lines beyond the edge with zeros. When M is less than one tile, leave them
  // out: whatever shared memory holds there reaches only rows of the output that do not exist.
  LeanBox a_box = kernel.a_box;
  const int tile_m = kernel.swapped ? kernel.tile_cols : kernel.tile_rows;
  if (kernel.a_is_k_major && a_box.lines == tile_m && args->m < tile_m) a_box.lines = args->m;
  const int a_lines = tile_m - (kernel.a_box.lines - a_box.lines), b_lines = kernel.tile_rows + kernel.tile_cols - tile_m;
  params.stage_bytes = (a_lines * 8 * kernel.a_bytes + b_lines * kernel.b_bits / (1 + kernel.is_sparse)) * kernel.tile_depth / 8;
  TRY(encode(kernel.swapped ? &params.rhs_map : &params.lhs_map, operands->a, a_box, true));
  TRY(encode(kernel.swapped ? &params.lhs_map : &params.rhs_map, operands->b, kernel.b_box, true));
  for (int i = 0; kernel.group_size && i < kernel.sides; i++) {
    TRY(encode(&params.side_maps[i], operands->sides[i], kernel.side_box, false));
    params.stage_bytes += kernel.side_box.width * kernel.side_box.lines * kernel.side_bytes;
  }
  if (kernel.is_sparse) {
    const Lines metadata = operands->sides[0];
    params.last_atom = metadata.lines - 1;
    // A tile taller than the weight leaves stale metadata to rows that do not exist, which only garbles those.
    params.atom_bytes = metadata.width < kernel.tile_rows * ATOM_ROW_BYTES ? metadata.width : kernel.tile_rows * ATOM_ROW_BYTES;
    params.stage_bytes += ceil_div(kernel.tile_depth, ATOM_DEPTH) * params.atom_bytes;
  }

  const Lines out = lines_of(args->out, args->m, args->n, true, OUT_BYTES);
  params.out_is_mapped = !obstacle(out) && out.width * OUT_BYTES % ALIGNMENT == 0;
  if (params.out_is_mapped) TRY(encode(&params.out_map, out, kernel.out_box, true));

  return enqueue(args, module, schedule(&params, args->k, module->resident_clusters), &params);
}
