// The host's half of scheduler.cuh: how many tiles there are, and how many clusters take them.
#pragma once

#include "lean/entry.h"

enum { MEMORY_BOUND_M = 64, MAX_TILES = INT32_MAX / 32 };

// Of the output. Half of a gated kernel's tile comes from each weight.
static int tile_height(void) { return kernel.tile_rows / (kernel.swapped ? kWeights : 1); }
static int tile_width(void) { return kernel.tile_cols / (kernel.swapped ? 1 : kWeights); }
static int tiles_of(const LeanParams* params) { return params->tiles_down * params->tiles_across * params->batches; }

// TMA is slow to fill lines beyond the edge with zeros, so a tile that would cross the edge moves back.
// Where it overlaps its neighbour, both write the same bits. Along a line, it moves by 16-byte units.
static int last_origin(int64_t extent, int tile, bool is_b) {
  const bool k_major = is_b ? kernel.b_is_k_major : kernel.a_is_k_major;
  const int element_bits = is_b ? kernel.b_bits : 8 * kernel.a_bytes;
  const int side_unit = kernel.is_sparse ? ATOM_ROWS : kernel.group_size ? ALIGNMENT / kernel.side_bytes : 1;
  const int unit = !k_major ? ALIGNMENT * 8 / element_bits : is_b ? side_unit : 1;
  return extent > tile ? ceil_div(extent - tile, unit) * unit : 0;
}

static CutlassPluginStatus divide_into_tiles(LeanParams* params, int64_t depth) {
  params->tiles_down = ceil_div(params->rows, tile_height() * kernel.cluster_rows);
  params->tiles_across = ceil_div(params->cols, tile_width() * kernel.cluster_cols);
  if ((double)params->tiles_down * params->tiles_across * params->batches > MAX_TILES)
    return fail(CUTLASS_PLUGIN_UNSUPPORTED, "the output has too many tiles");
  params->last_row = last_origin(params->rows, tile_height(), kernel.swapped);
  params->last_col = last_origin(params->cols, tile_width(), !kernel.swapped);
  params->steps = ceil_div(depth, kernel.tile_depth);
  if (params->steps < kernel.splits) params->steps = kernel.splits;  // the extra steps read zeros
  params->streams_weight = !kIsBatched && (kernel.swapped ? params->tiles_across : params->tiles_down) == 1;
  params->is_memory_bound = params->streams_weight && (kernel.swapped ? params->cols : params->rows) <= MEMORY_BOUND_M;
  return CUTLASS_PLUGIN_OK;
}

static int clusters_for(const LeanParams* parts, int waves) {
  int clusters = 0;
  for (int p = 0; p < kParts; p++) clusters += ceil_div(tiles_of(&parts[p]), waves);
  return clusters;
}

// Spreads the tiles evenly over the waves that they need anyway. Split-K clusters take one each.
// Returns how many clusters to launch.
static int deal_clusters(LeanParams* parts, int resident) {
  int waves = kernel.splits > 1 ? 1 : ceil_div(clusters_for(parts, 1), resident);
  while (kernel.splits == 1 && resident >= kParts && clusters_for(parts, waves) > resident) waves++;
  int dealt = 0;
  for (LeanParams* part = parts; part < parts + kParts; part++) {
    const int clusters = ceil_div(tiles_of(part), waves);
    part->first_cta = dealt * cluster_size(), part->ctas = clusters * cluster_size();
    part->band = band_height(part->tiles_down, clusters, kernel.tile_rows * kernel.cluster_rows, kernel.tile_cols * kernel.cluster_cols);
    dealt += clusters;
  }
  return dealt;
}
