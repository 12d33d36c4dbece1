// The host side of a lean sm90 kernel: check the operands, describe them to TMA, size the grid.
#pragma once

#include <stdalign.h>

#include "lean/module.h"
#include "lean/params.h"

enum { ELEMENT_BYTES = 2, TMA_ALIGNMENT = 16, LONG_LINE_BYTES = 8192, MEMORY_BOUND_M = 64 };
// Coordinates are 32-bit, and a ragged cluster reaches a little past the edge.
static const int64_t MAX_EXTENT = INT32_MAX - 4096;

// A matrix as TMA sees it: `lines` runs of `width` elements, `pitch` elements apart.
typedef struct {
  void* data;
  int64_t width, lines, step, pitch;
} Lines;

static int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

static Lines lines_of(CutlassPluginMatrix matrix, int64_t rows, int64_t cols, bool row_major) {
  Lines view = row_major ? (Lines){matrix.data, cols, rows, matrix.col_stride, matrix.row_stride}
                         : (Lines){matrix.data, rows, cols, matrix.row_stride, matrix.col_stride};
  // The stride along an extent of one is arbitrary.
  if (view.width == 1) view.step = 1;
  if (view.lines == 1) view.pitch = ceil_div(view.width, TMA_ALIGNMENT) * TMA_ALIGNMENT;
  return view;
}

static const char* tma_obstacle(Lines view) {
  if (view.step != 1) return "does not have the layout that the kernel was built for";
  if ((uintptr_t)view.data % TMA_ALIGNMENT) return "does not start on a 16-byte boundary";
  if (view.pitch * ELEMENT_BYTES % TMA_ALIGNMENT) return "has a stride that is not a multiple of 16 bytes";
  if (view.pitch < view.width) return "overlaps itself";
  return NULL;
}

// Every box is swizzled across its whole width.
static CutlassPluginStatus encode(LeanTensorMap* map, Lines view, LeanBox box) {
  const int box_bytes = box.width * ELEMENT_BYTES;
  const CUtensorMapSwizzle swizzle = box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                       : CU_TENSOR_MAP_SWIZZLE_32B;
  // Fetching ahead along a line delays the first stage, which only a long line pays back.
  const CUtensorMapL2promotion promotion =
      view.width * ELEMENT_BYTES >= LONG_LINE_BYTES ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  const cuuint64_t extents[] = {view.width, view.lines}, pitch[] = {view.pitch * ELEMENT_BYTES};
  const cuuint32_t box_extents[] = {box.width, box.lines}, dense[] = {1, 1};
  TRY_DRIVER(cuTensorMapEncodeTiled, (CUtensorMap*)map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, view.data, extents,
             pitch, box_extents, dense, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return CUTLASS_PLUGIN_OK;
}

static LeanMatrix in_mma_frame(CutlassPluginMatrix matrix) {
  return kernel.swapped ? (LeanMatrix){matrix.data, matrix.col_stride, matrix.row_stride}
                        : (LeanMatrix){matrix.data, matrix.row_stride, matrix.col_stride};
}

// TMA is slow to fill lines beyond the edge with zeros, so a tile that would cross the edge moves back.
// Where it overlaps its neighbour, both write the same bits. Along a line, it moves by 16-byte units.
static int last_origin(int64_t extent, int tile, bool k_major) {
  const int unit = k_major ? 1 : TMA_ALIGNMENT / ELEMENT_BYTES;
  return extent > tile ? ceil_div(extent - tile, unit) * unit : 0;
}

// Fills in the tile schedule, and returns how many clusters to launch.
static int schedule(LeanParams* params, int64_t depth, int resident) {
  const int height = kernel.tile_rows * kernel.cluster_rows, width = kernel.tile_cols * kernel.cluster_cols;
  params->tiles_down = ceil_div(params->rows, height);
  params->tiles_across = ceil_div(params->cols, width);
  params->last_row = last_origin(params->rows, kernel.tile_rows, kernel.swapped ? kernel.b_is_k_major : kernel.a_is_k_major);
  params->last_col = last_origin(params->cols, kernel.tile_cols, kernel.swapped ? kernel.a_is_k_major : kernel.b_is_k_major);
  params->steps = ceil_div(depth, kernel.tile_depth);
  if (params->steps < kernel.splits) params->steps = kernel.splits;  // the extra steps read zeros

  // Spread the tiles evenly over the waves that they need anyway. Split-K clusters take one each.
  const int tiles = params->tiles_down * params->tiles_across;
  const int clusters = kernel.splits > 1 ? tiles : ceil_div(tiles, ceil_div(tiles, resident));

  // A wave reads the fewest bytes when it covers a square of the output.
  int band = 1;
  while (band < params->tiles_down && (int64_t)band * band * height < (int64_t)clusters * width) band++;
  const int bands = (params->tiles_down + band / 2) / band;
  params->band = ceil_div(params->tiles_down, bands);
  params->streams_weight = (kernel.swapped ? params->tiles_across : params->tiles_down) == 1;
  params->is_memory_bound = params->streams_weight && (kernel.swapped ? params->cols : params->rows) <= MEMORY_BOUND_M;
  return clusters;
}

static CutlassPluginStatus launch_in_context(const CutlassPluginArgs* args, const Module* module, Lines a, Lines b) {
  LeanParams params = {.rows = kernel.swapped ? args->n : args->m,
                       .cols = kernel.swapped ? args->m : args->n,
                       .out = in_mma_frame(args->out)};
  for (int i = 0; i < kernel.inputs; i++) params.inputs[i] = in_mma_frame(args->operands[2 + i]);

  // TMA is slow to fill lines beyond the edge with zeros. When M is less than one tile, leave them
  // out: whatever shared memory holds there reaches only rows of the output that do not exist.
  LeanBox a_box = kernel.a_box;
  const int tile_m = kernel.swapped ? kernel.tile_cols : kernel.tile_rows;
  if (kernel.a_is_k_major && a_box.lines == tile_m && args->m < tile_m) a_box.lines = args->m;
  const int lines = kernel.tile_rows + kernel.tile_cols - (kernel.a_box.lines - a_box.lines);
  params.stage_bytes = lines * kernel.tile_depth * ELEMENT_BYTES;
  TRY(encode(kernel.swapped ? &params.rhs_map : &params.lhs_map, a, a_box));
  TRY(encode(kernel.swapped ? &params.lhs_map : &params.rhs_map, b, kernel.b_box));

  const Lines out = lines_of(args->out, args->m, args->n, true);
  params.out_is_mapped = !tma_obstacle(out) && out.width * ELEMENT_BYTES % TMA_ALIGNMENT == 0;
  if (params.out_is_mapped) TRY(encode(&params.out_map, out, kernel.out_box));

  CUlaunchAttribute pdl = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                           .value.programmaticStreamSerializationAllowed = 1};
  CUlaunchConfig config = launch_config(schedule(&params, args->k, module->resident_clusters));
  config.hStream = args->stream;
  config.attrs = &pdl;
  config.numAttrs = args->flags & CUTLASS_PLUGIN_PDL ? 1 : 0;
  void* arguments[] = {&params};
  TRY_DRIVER(cuLaunchKernelEx, &config, module->function, arguments, NULL);
  return CUTLASS_PLUGIN_OK;
}

CutlassPluginStatus cutlass_plugin_launch(const CutlassPluginArgs* args) {
  if (args->m == 0 || args->n == 0) return CUTLASS_PLUGIN_OK;
  if (args->k == 0) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "K is zero");
  if (args->m > MAX_EXTENT || args->n > MAX_EXTENT || args->k > MAX_EXTENT)
    return fail(CUTLASS_PLUGIN_UNSUPPORTED, "an extent is above %lld", (long long)MAX_EXTENT);

  const Lines a = lines_of(args->operands[0], args->m, args->k, kernel.a_is_k_major);
  const Lines b = lines_of(args->operands[1], args->k, args->n, !kernel.b_is_k_major);
  if (tma_obstacle(a)) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "a %s", tma_obstacle(a));
  if (tma_obstacle(b)) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "b %s", tma_obstacle(b));

  TRY(cutlass_plugin_load(args->device));
  const Module* module = &modules[args->device];
  CUcontext current;
  TRY_DRIVER(cuCtxGetCurrent, &current);
  if (current == module->context) return launch_in_context(args, module, a, b);

  TRY_DRIVER(cuCtxPushCurrent, module->context);
  CutlassPluginStatus status = launch_in_context(args, module, a, b);
  driver.cuCtxPopCurrent(&current);
  return status;
}

// Split-K reduces through distributed shared memory, so launches share no scratch.
uint64_t cutlass_plugin_workspace_size(const CutlassPluginArgs* args) {
  (void)args;
  return 0;
}

const char* cutlass_plugin_last_error(void) { return last_error; }
