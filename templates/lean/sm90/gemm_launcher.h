// The host side of a lean sm90 kernel: it counts the tiles and clusters for scheduler.cuh, and describes the operands to TMA.
#pragma once

#include <time.h>

#include "lean/entry.h"

enum { MEMORY_BOUND_M = 64, MAX_TILES = INT32_MAX / 32, MAX_PIECES = 8, LONG_STREAM_BYTES = 384 * 1024 };

// A tile's extents in the output. Half of a gated kernel's tile comes from each weight.
static int tile_height(void) { return kernel.tile_rows / (kernel.swapped ? kWeights : 1); }
static int tile_width(void) { return kernel.tile_cols / (kernel.swapped ? 1 : kWeights); }
static int tiles_of(const LeanParams* params) { return params->tiles_down * params->tiles_across * params->batches; }

// TMA is slow to fill rows beyond the edge with zeros, so a tile that would cross the edge moves back.
// Where it overlaps its neighbour, both write the same bits. Along the contiguous axis, it moves by 16-byte units.
// Stream-K sums two tiles in different orders, so they must not overlap.
static int last_origin(int64_t extent, int tile, bool is_b) {
  if (kernel.is_stream_k) return (extent - 1) / tile * tile;
  const bool k_major = is_b ? kernel.b_is_k_major : kernel.a_is_k_major;
  const int element_bits = is_b ? kernel.b_bits : 8 * kernel.a_bytes;
  const int segment = tile % SCALE_BLOCK ? tile & -tile : SCALE_BLOCK;  // as in BlockScales
  const int aux_unit = kernel.is_sparse ? ATOM_ROWS : kIsBlockScaled ? segment : kernel.group_size ? ALIGNMENT / kernel.scale_bytes : 1;
  const int unit = !k_major ? ALIGNMENT * 8 / element_bits : is_b ? aux_unit : 1;
  return extent > tile ? ceil_div(extent - tile, unit) * unit : 0;
}

static CutlassPluginStatus divide_into_tiles(LeanParams* params, int64_t depth) {
  params->tiles_down = ceil_div(params->rows, tile_height() * kernel.cluster_rows);
  params->tiles_across = ceil_div(params->cols, tile_width() * kernel.cluster_cols);
  if ((double)params->tiles_down * params->tiles_across * params->batches > MAX_TILES)
    return fail(CUTLASS_PLUGIN_UNSUPPORTED, "the output has too many tiles");
  params->last_row = last_origin(params->rows, tile_height(), kernel.swapped);
  params->last_col = last_origin(params->cols, tile_width(), !kernel.swapped);
  params->k_tiles = ceil_div(depth, kernel.tile_depth);
  if (params->k_tiles < kernel.splits) params->k_tiles = kernel.splits;  // the extra tiles read zeros
  params->streams_weight = !kHasBatchAxis && (kernel.swapped ? params->tiles_across : params->tiles_down) == 1;
  params->is_memory_bound = params->streams_weight && (kernel.swapped ? params->cols : params->rows) <= MEMORY_BOUND_M;
  return CUTLASS_PLUGIN_OK;
}

// Only the device knows how many tiles there are, so every cluster that could have one is launched.
static CutlassPluginStatus divide_groups(LeanParams* params, int64_t n, int resident, int* clusters) {
  const int height = tile_height() * kernel.cluster_rows, width = tile_width() * kernel.cluster_cols;
  const int tokens = kernel.swapped ? width : height;
  LeanRouting* routing = &params->routing;
  TRY(count_group_tiles(routing, n, tokens, kernel.swapped ? height : width));
  params->streams_weight = routing->extent <= (int64_t)routing->groups * tokens;
  params->is_memory_bound = params->streams_weight && routing->extent <= routing->groups * MEMORY_BOUND_M;
  const int most = routing->most_token_tiles * routing->channel_tiles;
  *clusters = most < resident * kernel.ctas_per_sm ? most : resident * kernel.ctas_per_sm;
  return CUTLASS_PLUGIN_OK;
}

static int clusters_for(const LeanParams* parts, int waves) {
  int clusters = 0;
  for (int p = 0; p < kParts; p++) clusters += ceil_div(tiles_of(&parts[p]), waves);
  return clusters;
}

// Spreads the tiles evenly over the waves that they need anyway. Split-K clusters take one each.
// Returns how many clusters to launch.
static int assign_clusters(LeanParams* parts, int resident) {
  int waves = kernel.splits > 1 ? 1 : ceil_div(clusters_for(parts, 1), resident);
  while (kernel.splits == 1 && resident >= kParts && clusters_for(parts, waves) > resident) waves++;
  int assigned = 0;
  for (LeanParams* part = parts; part < parts + kParts; part++) {
    const int clusters = ceil_div(tiles_of(part), waves);
    part->first_cta = assigned * cluster_size(), part->ctas = clusters * cluster_size();
    part->raster_group = raster_group_height(part->tiles_down, clusters, kernel.tile_rows * kernel.cluster_rows, kernel.tile_cols * kernel.cluster_cols);
    assigned += clusters;
  }
  return assigned;
}

// A value that no workspace holds by chance, or from another launch.
static uint64_t unique_flag(void) {
  static atomic_ullong launches;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return ((now.tv_sec * 1000000000ull + now.tv_nsec) ^ (uintptr_t)&launches << 16 ^ launches++ << 48) * 0x9e3779b97f4a7c15ull | 1;
}

// Stream-K takes the tiles of the last, partial wave. Any whole wave before it joins them, so that a tile has at most two pieces.
static CutlassPluginStatus assign_k_tiles(const CutlassPluginArgs* args, const Module* module, LeanParams* params, int* clusters) {
  const int resident = module->resident_clusters, tiles = tiles_of(params);
  const int divided = tiles % resident == 0 ? 0 : tiles < resident ? tiles : resident + tiles % resident;
  const int64_t k_tiles = (int64_t)divided * params->k_tiles, most = (int64_t)tiles * (params->k_tiles < MAX_PIECES ? params->k_tiles : MAX_PIECES);
  if (k_tiles > INT32_MAX) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "K is too large for stream-K");
  *clusters = most < resident ? most : resident;
  params->raster_group = raster_group_height(params->tiles_down, *clusters, kernel.tile_rows * kernel.cluster_rows, kernel.tile_cols * kernel.cluster_cols);
  params->stream_k = (LeanStreamK){.tiles = divided, .share = k_tiles / *clusters, .longer = k_tiles % *clusters, .partials = args->workspace,
                                   .flags = (void*)((char*)args->workspace + partial_bytes(module)), .ready = unique_flag()};
  return CUTLASS_PLUGIN_OK;
}

enum { LONG_ROW_BYTES = 8192 };

typedef enum { OPERAND, SCALES, SUBTILE } Role;

// A swizzled box is swizzled across its whole width. TMA rounds fp32 operands to TF32, which WGMMA would truncate.
static CutlassPluginStatus encode(LeanTensorMap* map, Role role, Pitched view, int64_t batches, LeanBox box) {
  const bool swizzled = role != SCALES;
  const int box_bytes = box.width * view.element_bytes;
  const CUtensorMapSwizzle swizzle = !swizzled || box_bytes == 16 ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : box_bytes == 128           ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_bytes == 64            ? CU_TENSOR_MAP_SWIZZLE_64B
                                                                  : CU_TENSOR_MAP_SWIZZLE_32B;
  const CUtensorMapDataType type = view.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : view.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : role == OPERAND         ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                                             : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  // Fetching ahead along a row delays the first stage, which only a long row pays back.
  const CUtensorMapL2promotion promotion =
      swizzled && view.width * view.element_bytes >= LONG_ROW_BYTES ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                                     : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  // For groups along K, a matrix of `tile_depth` rows starts at each row; see OperandTile::Source.
  if (kHasGroupsAlongK && role == OPERAND) batches = view.height, view.height = kernel.tile_depth, view.batch_pitch = view.pitch;
  const cuuint64_t extents[] = {view.width, view.height, view.batch_pitch ? batches : 1};
  const cuuint64_t pitch[] = {view.pitch * view.element_bytes, (view.batch_pitch ? view.batch_pitch : view.pitch) * view.element_bytes};
  const cuuint32_t box_extents[] = {box.width, box.height, 1}, dense[] = {1, 1, 1};
  TRY_DRIVER(cuTensorMapEncodeTiled, (CUtensorMap*)map, type, 2 + kHasBatchAxis, view.data, extents,
             pitch, box_extents, dense, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return CUTLASS_PLUGIN_OK;
}

// TMA is given the same group for all of a kernel's weights and scales.
static CutlassPluginStatus check_varies(const LeanParams* params, Pitched view) {
  if ((view.batch_pitch != 0) == params->b_varies) return CUTLASS_PLUGIN_OK;
  return fail(CUTLASS_PLUGIN_UNSUPPORTED, "the groups share some of their weights or scales, but not all");
}

static CutlassPluginStatus map_operands(LeanParams* params, const Operands* part, int64_t m) {
  // TMA is slow to fill rows beyond the edge with zeros. When M is less than one tile, leave them
  // out: whatever shared memory holds there reaches only rows of the output that do not exist.
  LeanBox a_box = kernel.a_box;
  const int tile_m = kernel.swapped ? kernel.tile_cols : kernel.tile_rows;
  if (kernel.a_is_k_major && a_box.height == tile_m && m < tile_m) a_box.height = m;
  const int a_rows = kCopiesTokens ? 0 : tile_m - (kernel.a_box.height - a_box.height), b_rows = kernel.tile_rows + kernel.tile_cols - tile_m;
  params->stage_bytes = (a_rows * 8 * kernel.a_bytes + b_rows * kernel.b_bits / (1 + kernel.is_sparse)) * kernel.tile_depth / 8;
  params->a_varies = part->a.batch_pitch != 0, params->b_varies = part->weights[0].b.batch_pitch != 0;
  if (!kCopiesTokens) TRY(encode(&params->a_map, OPERAND, part->a, params->batches, a_box));

  const int64_t weights = kHasGroups ? params->routing.groups : params->batches;
  for (int w = 0; w < kWeights; w++) {
    const Weight* weight = &part->weights[w];
    copy_to_mma_frame(params->aux[w], weight->aux, kernel.aux_count);
    TRY(check_varies(params, weight->b));
    TRY(encode(&params->b_maps[w], OPERAND, weight->b, weights, kernel.b_box));
    for (int i = 0; kernel.group_size && i < kernel.aux_count; i++) {
      TRY(check_varies(params, weight->aux_views[i]));
      TRY(encode(&params->aux_maps[w][i], SCALES, weight->aux_views[i], weights, kernel.scale_box));
      params->stage_bytes += kernel.scale_box.width * kernel.scale_box.height * kernel.scale_bytes;
    }
  }
  if (kernel.is_sparse) {
    const Pitched metadata = part->weights[0].aux_views[0];
    params->last_atom = metadata.height - 1;
    // A tile taller than the weight leaves stale metadata to rows that do not exist, which only garbles those.
    params->atom_bytes = metadata.width < kernel.tile_rows * ATOM_ROW_BYTES ? metadata.width : kernel.tile_rows * ATOM_ROW_BYTES;
    params->stage_bytes += ceil_div(kernel.tile_depth, ATOM_DEPTH) * params->atom_bytes;
  }
  return CUTLASS_PLUGIN_OK;
}

// Whether every tile of an [M, N] matrix starts and ends on 16 bytes.
static bool is_aligned(Pitched view) { return !why_unreadable(view) && view.width * view.element_bytes % ALIGNMENT == 0; }

static CutlassPluginStatus map_epilogue(LeanParams* params, const Operands* part, int64_t m) {
  copy_to_mma_frame(params->inputs, part->inputs, kernel.inputs);
  copy_to_mma_frame(params->outs, part->outs, kOutputs);
  for (int i = 0; i < kernel.inputs; i++)  // only readers of 16-bit matrices ask
    params->inputs_are_aligned |= is_aligned(pitched_view(part->inputs[i], m, part->n, true, 2)) << i;
  if (kResidual >= 0 && params->inputs_are_aligned >> kResidual & 1) {
    const Pitched input = pitched_view(part->inputs[kResidual], m, part->n, true, 2);
    params->residual_is_mapped = true, params->residual_varies = input.batch_pitch != 0;
    TRY(encode(&params->residual_map, SUBTILE, input, params->batches, kernel.residual_box));
  }
  for (int i = 0; i < kOutputs; i++) {
    const Pitched out = pitched_view(part->outs[i], m, part->n, true, kernel.out_bytes[i]);
    params->out_is_mapped[i] = is_aligned(out) && (out.batch_pitch || params->batches == 1);
    if (params->out_is_mapped[i]) TRY(encode(&params->out_maps[i], SUBTILE, out, params->batches, kernel.out_boxes[i]));
  }
  return CUTLASS_PLUGIN_OK;
}

// CTAs that start beside the previous kernel crowd onto the SMs that it left free, and then share their bandwidth.
// Where each SM has much of a weight to read, that costs more than the overlap saves.
static bool needs_even_spread(const CutlassPluginArgs* args, const Module* module, const LeanParams* params, int clusters) {
  const int sms = (clusters < module->resident_clusters ? clusters : module->resident_clusters) * cluster_size();
  const double weight_bytes = (double)kWeights * args->n * args->k * kernel.b_bits / (kernel.is_sparse ? 16 : 8);
  return !kHasGroups && params->is_memory_bound && weight_bytes >= (double)LONG_STREAM_BYTES * sms;
}

static CutlassPluginStatus launch_in_context(const CutlassPluginArgs* args, const Operands* parts, const Module* module) {
  const int64_t batches = kIsBatched || kHasGroupsAlongK ? args->batches : 1;
  if (batches < 0 || batches > CUTLASS_PLUGIN_MAX_EXTENT) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "there are too many batches");
  LeanParams all[kParts];
  for (int p = 0; p < kParts; p++) {
    const int64_t n = parts[p].n;
    all[p] = (LeanParams){.rows = kernel.swapped ? n : args->m, .cols = kernel.swapped ? args->m : n, .batches = batches};
    if (kHasOffsets || kIsBlockScaled) all[p].routing = parts[p].routing;
    TRY(map_operands(&all[p], &parts[p], args->m));
    TRY(map_epilogue(&all[p], &parts[p], args->m));
    TRY(divide_into_tiles(&all[p], args->k));
  }
  int clusters;
  if (kHasGroups) TRY(divide_groups(all, args->n, module->resident_clusters, &clusters));
  else if (kernel.is_stream_k) TRY(assign_k_tiles(args, module, all, &clusters));
  else clusters = assign_clusters(all, module->resident_clusters);
  return enqueue(args, parts, module, clusters, 0, !needs_even_spread(args, module, all, clusters), all);
}
