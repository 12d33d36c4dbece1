// The entry points that all lean kernels share. They check the operands, and call the kernel's own `launch_in_context`.
#pragma once

#include "lean/module.h"

enum { ALIGNMENT = 16, CACHE_LINE = 128, INT4_CHUNK = 32, SCALE_BLOCK = 128, MAX_GROUPS = 1024 };
enum { ATOM_ROWS = 64, ATOM_DEPTH = 128, ATOM_ROW_BYTES = 16 };  // of a sparse weight's metadata

// A matrix in the order of its memory: `height` rows that are `pitch` elements apart, each of `width` elements that are `step` apart.
typedef struct {
  void* data;
  int64_t width, height, step, pitch;
  int element_bytes;
  int64_t batch_pitch;
} Pitched;

typedef struct {
  Pitched b, aux_views[LEAN_MAX_AUX];  // aux_views only for those that vary along K
  LeanMatrix aux[LEAN_MAX_AUX];
} Weight;

// The operands of one GEMM, among those that are fused horizontally.
typedef struct {
  int64_t n;
  Pitched a;
  Weight weights[kWeights];
  LeanMatrix inputs[LEAN_MAX_INPUTS], outs[kOutputs];
  LeanRouting routing;
  LeanPrologueParams prologue;  // the first part has it for all
} Operands;

static int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

static Pitched pitched_view(LeanMatrix x, int64_t rows, int64_t cols, bool row_major, int element_bytes) {
  const int64_t batch_pitch = kHasBatchAxis ? x.batch_stride : 0;
  Pitched view = row_major ? (Pitched){x.data, cols, rows, x.col_stride, x.row_stride, element_bytes, batch_pitch}
                           : (Pitched){x.data, rows, cols, x.row_stride, x.col_stride, element_bytes, batch_pitch};
  // The stride along an extent of one is arbitrary.
  if (view.width == 1) view.step = 1;
  if (view.height == 1) view.pitch = ceil_div(view.width, ALIGNMENT) * ALIGNMENT;
  return view;
}

// Why loads of `alignment` bytes cannot read a matrix, as a format of its name and that number, or NULL if they can.
static const char* why_unreadable_by(Pitched view, int alignment) {
  if (view.step != 1) return "%s does not have the layout that the kernel was built for";
  if ((uintptr_t)view.data % alignment) return "%s does not start on a %d-byte boundary";
  if ((view.pitch | view.batch_pitch) * view.element_bytes % alignment) return "%s has a stride that is not a multiple of %d bytes";
  if (view.pitch < view.width) return "%s overlaps itself";
  return NULL;
}

// The same for TMA and 16-byte accesses.
static inline const char* why_unreadable(Pitched view) { return why_unreadable_by(view, ALIGNMENT); }

static CutlassPluginStatus check_readable(const char* name, Pitched view) {
  const char* reason = why_unreadable_by(view, kernel.alignment);
  return reason ? fail(CUTLASS_PLUGIN_UNSUPPORTED, reason, name, kernel.alignment) : CUTLASS_PLUGIN_OK;
}

static LeanMatrix with_batch_stride(const CutlassPluginArgs* args, CutlassPluginMatrix x, const int64_t* stride) {
  return (LeanMatrix){x.data, x.row_stride, x.col_stride, .batch_stride = kHasBatchAxis && args->batches > 1 ? *stride : 0};
}

static LeanMatrix operand(const CutlassPluginArgs* args, int index) {
  return with_batch_stride(args, args->operands[index], &args->batch_strides[index]);
}

static CutlassPluginStatus read_input(const CutlassPluginArgs* args, int index, int slot, LeanMatrix* input) {
  *input = operand(args, index);
  if (!((kRunsInputs | kPeriodicInputs) >> slot & 1)) return CUTLASS_PLUGIN_OK;
  const int64_t rows = args->rows[index];
  if (rows < 1 || rows > CUTLASS_PLUGIN_MAX_EXTENT) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "input %d has no rows, or too many", slot);
  input->period = kRunsInputs >> slot & 1 ? ceil_div(args->m, rows) : rows;
  return CUTLASS_PLUGIN_OK;
}

static CutlassPluginStatus read_weight(const CutlassPluginArgs* args, int index, int64_t n, Weight* weight) {
  const int64_t b_rows = kernel.is_sparse     ? ceil_div(args->k, 4) * 2
                         : kernel.b_bits == 4 ? ceil_div(args->k, INT4_CHUNK) * INT4_CHUNK / 2
                                              : args->k;
  weight->b = pitched_view(operand(args, index), b_rows, n, !kernel.b_is_k_major, ceil_div(kernel.b_bits, 8));
  TRY(check_readable("b", weight->b));
  for (int i = 0; i < kernel.aux_count; i++) weight->aux[i] = operand(args, index + 1 + i);
  if (kernel.is_sparse) {
    const int64_t width = ceil_div(n, ATOM_ROWS) * ATOM_ROWS * ATOM_ROW_BYTES;
    weight->aux_views[0] = pitched_view(weight->aux[0], ceil_div(args->k, ATOM_DEPTH), width, true, 1);
    TRY(check_readable("the metadata", weight->aux_views[0]));
  }
  for (int i = 0; kernel.group_size && i < kernel.aux_count; i++) {
    weight->aux_views[i] = pitched_view(weight->aux[i], ceil_div(args->k, kernel.group_size), n, true, kernel.scale_bytes);
    TRY(check_readable(i ? "the matrix of zeros" : "the matrix of scales", weight->aux_views[i]));
  }
  return CUTLASS_PLUGIN_OK;
}

static CutlassPluginStatus read_vector(const char* name, CutlassPluginMatrix vector, int64_t length, const int** data) {
  *data = vector.data;
  return length > 1 && vector.col_stride != 1 ? fail(CUTLASS_PLUGIN_UNSUPPORTED, "the %s are not contiguous", name) : CUTLASS_PLUGIN_OK;
}

// Reads the block scales of `a`, the offsets and the indices, from `index` on.
static CutlassPluginStatus read_routing(const CutlassPluginArgs* args, int index, Pitched a, LeanRouting* routing) {
  if (kHasOffsets && (args->batches < 1 || args->batches > MAX_GROUPS))
    return fail(CUTLASS_PLUGIN_UNSUPPORTED, "there must be from 1 to %d groups", MAX_GROUPS);
  if (kHasGroups && (a.height < 1 || a.height > CUTLASS_PLUGIN_MAX_EXTENT || a.pitch * a.element_bytes > CUTLASS_PLUGIN_MAX_EXTENT))
    return fail(CUTLASS_PLUGIN_UNSUPPORTED, "a has no rows, too many, or rows that are over 2 GB apart");
  *routing = (LeanRouting){.groups = kHasOffsets ? args->batches : 1, .extent = kHasGroupsAlongK ? args->k : args->m,
                           .a = a.data, .a_pitch = a.pitch * a.element_bytes, .a_rows = a.height,
                           .a_row_bytes = a.width * a.element_bytes, .k_blocks = ceil_div(args->k, SCALE_BLOCK)};
  if (kIsBlockScaled) routing->a_scales = operand(args, index++);
  if (kHasOffsets) TRY(read_vector("offsets", args->operands[index++], args->batches, &routing->offsets));
  if (kIsGathered) TRY(read_vector("indices", args->operands[index], args->m, &routing->indices));
  return CUTLASS_PLUGIN_OK;
}

// Bounds the tiles of a grouped kernel, whatever the offsets are. Each has `tokens` by `channels` of the result.
static inline CutlassPluginStatus count_group_tiles(LeanRouting* routing, int64_t n, int tokens, int channels) {
  const int64_t m = routing->extent, padded = (m + (int64_t)routing->groups * (tokens - 1)) / tokens;
  routing->most_token_tiles = padded < m ? padded : m, routing->channel_tiles = ceil_div(n, channels);
  // Offsets that fall can give every group all the rows.
  if ((int64_t)routing->most_token_tiles * (routing->channel_tiles + routing->groups) > INT32_MAX / 2)
    return fail(CUTLASS_PLUGIN_UNSUPPORTED, "the output has too many tiles");
  return CUTLASS_PLUGIN_OK;
}

static CutlassPluginStatus read_tokens(const CutlassPluginArgs* args, int index, const char* name, int64_t count, LeanMatrix* matrix) {
  const Pitched view = pitched_view(operand(args, index), count, args->k, true, kernel.a_bytes);
  *matrix = (LeanMatrix){.data = view.data, .col_stride = view.pitch};
  return check_readable(name, view);
}

static CutlassPluginStatus read_prologue(const CutlassPluginArgs* args, int index, LeanPrologueParams* prologue) {
  if (args->k * kernel.a_bytes % ALIGNMENT) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "with a prologue, K must be a multiple of 8");
  if (kernel.has_norm_weight) TRY(read_tokens(args, index++, "the norm's weight", 1, &prologue->norm_weight));
  if (kernel.adds_residual) TRY(read_tokens(args, index++, "the residual", args->m, &prologue->residual));
  if (kernel.adds_residual) TRY(read_tokens(args, index, "the sum", args->m, &prologue->sum));
  return CUTLASS_PLUGIN_OK;
}

static CutlassPluginStatus read_operands(const CutlassPluginArgs* args, Operands* parts) {
  int64_t shares = 0;
  for (int p = 0; p < kParts; p++) shares += kernel.parts[p];
  if (args->n % shares) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "N is not a multiple of %lld, the sum of the parts", (long long)shares);
  const Pitched a = pitched_view(operand(args, 0), kIsGathered ? args->a_rows : args->m, args->k, kernel.a_is_k_major, kernel.a_bytes);
  TRY(check_readable("a", a));

  LeanMatrix out = with_batch_stride(args, args->out, &args->out_batch_stride);
  if (kHasGroups) out.batch_stride = 0;
  int index = 1;
  for (int p = 0; p < kParts; p++) {
    Operands* part = &parts[p];
    part->n = args->n / shares * kernel.parts[p], part->a = a, part->outs[0] = out;
    for (int i = 0; i < kWeights; i++, index += 1 + kernel.aux_count) TRY(read_weight(args, index, part->n, &part->weights[i]));
    if (kHasOffsets || kIsBlockScaled) TRY(read_routing(args, index, a, &part->routing));
    index += kIsBlockScaled + kHasOffsets + kIsGathered;
    for (int i = 0; i < kernel.inputs; i++) TRY(read_input(args, index++, i, &part->inputs[i]));
    for (int i = 1; i < kOutputs; i++) part->outs[i] = operand(args, index++);
    out.data = (char*)out.data + part->n * out.col_stride * kernel.out_bytes[0];
  }
  return kernel.has_fused_prologue || kernel.has_separate_norm ? read_prologue(args, index, &parts->prologue) : CUTLASS_PLUGIN_OK;
}

static void copy_to_mma_frame(LeanMatrix* to, const LeanMatrix* from, int count) {
  for (int i = 0; i < count; i++) {
    to[i] = from[i];
    if (kernel.swapped) to[i].row_stride = from[i].col_stride, to[i].col_stride = from[i].row_stride;
  }
}

static CutlassPluginStatus launch_in_context(const CutlassPluginArgs* args, const Operands* parts, const Module* module);

// The height of a raster group, in tiles. A wave of `clusters` reads the fewest bytes when it covers a square of the output.
static inline int raster_group_height(int tiles_down, int clusters, int height, int width) {
  int raster_group = 1;
  while (raster_group < tiles_down && (int64_t)raster_group * raster_group * height < (int64_t)clusters * width) raster_group++;
  return ceil_div(tiles_down, (tiles_down + raster_group / 2) / raster_group);
}

static CutlassPluginStatus enqueue_one(const CutlassPluginArgs* args, CUfunction function, CUlaunchConfig config, bool overlaps, void* params) {
  CUlaunchAttribute pdl = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                           .value.programmaticStreamSerializationAllowed = 1};
  config.hStream = args->stream;
  config.attrs = &pdl;
  config.numAttrs = overlaps && args->flags & CUTLASS_PLUGIN_PDL && !kernel.ptx;  // only on sm90 does every kernel wait
  TRY_DRIVER(cuLaunchKernelEx, &config, function, &params, NULL);
  return CUTLASS_PLUGIN_OK;
}

// Launches any separate norm, and then the GEMM, which `overlaps` the kernel before it if the caller allows.
static CutlassPluginStatus enqueue(const CutlassPluginArgs* args, const Operands* parts, const Module* module, int clusters,
                                   int more_shared_bytes, bool overlaps, void* params) {
  if (kernel.has_separate_norm) {
    LeanNormParams norm = {.prologue = parts->prologue, .normalized = {.data = parts->a.data, .col_stride = args->k}, .depth = args->k};
    TRY(read_tokens(args, 0, "a", args->m, &norm.activations));
    TRY(enqueue_one(args, module->norm, launch_config(args->m, LEAN_NORM_THREADS, 0), true, &norm));
  }
  const CUlaunchConfig config = launch_config(clusters * cluster_size(), kernel.threads, kernel.shared_bytes + more_shared_bytes);
  return enqueue_one(args, module->function, config, overlaps, params);
}

// A workspace starts with stream-K's share: for each CTA, a tile of partial sums and a flag for each of its warps.
static uint64_t partial_bytes(const Module* module) {
  return (uint64_t)module->resident_clusters * cluster_size() * kernel.tile_rows * kernel.tile_cols * sizeof(float);
}

// No other context has more SMs than the primary one.
static uint64_t stream_k_bytes(int device) {
  if (!kernel.is_stream_k) return 0;
  const Module* module = &modules[device];
  const uint64_t flag_bytes = module->resident_clusters * cluster_size() * LEAN_MAX_CONSUMER_WARPS * sizeof(uint64_t);
  return ceil_div(partial_bytes(module) + flag_bytes, CACHE_LINE) * CACHE_LINE;
}

// Then comes the result of a separate norm.
uint64_t cutlass_plugin_workspace_size(const CutlassPluginArgs* args) {
  if (kernel.is_stream_k && cutlass_plugin_load(args->device) != CUTLASS_PLUGIN_OK) return 0;
  return stream_k_bytes(args->device) + kernel.has_separate_norm * args->m * args->k * kernel.a_bytes;
}

static CutlassPluginStatus use_workspace(const CutlassPluginArgs* args, Operands* parts) {
  if (args->workspace_bytes < cutlass_plugin_workspace_size(args)) return fail(CUTLASS_PLUGIN_NEEDS_WORKSPACE, "the workspace is too small");
  if ((uintptr_t)args->workspace % ALIGNMENT) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "the workspace does not start on %d bytes", ALIGNMENT);
  for (int p = 0; kernel.has_separate_norm && p < kParts; p++)
    parts[p].a.data = (char*)args->workspace + stream_k_bytes(args->device), parts[p].a.pitch = args->k;
  return CUTLASS_PLUGIN_OK;
}

CutlassPluginStatus cutlass_plugin_launch(const CutlassPluginArgs* args) {
  if (args->m == 0 || args->n == 0 || (kIsBatched && args->batches == 0)) return CUTLASS_PLUGIN_OK;
  TRY(check_extents(args));
  Operands parts[kParts];
  TRY(read_operands(args, parts));

  TRY(cutlass_plugin_load(args->device));
  if (kernel.is_stream_k || kernel.has_separate_norm) TRY(use_workspace(args, parts));
  const Module* module;
  TRY(module_for(args, &module));
  CUcontext current;
  TRY_DRIVER(cuCtxGetCurrent, &current);
  if (current == module->context) return launch_in_context(args, parts, module);

  TRY_DRIVER(cuCtxPushCurrent, module->context);
  CutlassPluginStatus status = launch_in_context(args, parts, module);
  driver.cuCtxPopCurrent(&current);
  return status;
}

const char* cutlass_plugin_last_error(void) { return last_error; }
