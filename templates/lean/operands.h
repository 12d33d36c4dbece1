// A launch's operands as a lean kernel sees them, and whether it can read them.
#pragma once

#include "lean/module.h"

enum { ALIGNMENT = 16, INT4_CHUNK = 32 };
enum { ATOM_ROWS = 64, ATOM_DEPTH = 128, ATOM_ROW_BYTES = 16 };  // of a sparse weight's metadata

// `lines` runs of `width` elements, `pitch` elements apart.
typedef struct {
  void* data;
  int64_t width, lines, step, pitch;
  int element_bytes;
  int64_t batch_pitch;
} Lines;

typedef struct {
  Lines b, side_lines[LEAN_MAX_SIDES];  // sides only when they vary along K
  LeanMatrix sides[LEAN_MAX_SIDES];
} Weight;

// Of one part.
typedef struct {
  int64_t n;
  Lines a;
  Weight weights[kWeights];
  LeanMatrix inputs[LEAN_MAX_INPUTS], outs[kOutputs];
} Operands;

static int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

static Lines lines_of(LeanMatrix x, int64_t rows, int64_t cols, bool row_major, int element_bytes) {
  Lines view = row_major ? (Lines){x.data, cols, rows, x.col_stride, x.row_stride, element_bytes, x.batch_stride}
                         : (Lines){x.data, rows, cols, x.row_stride, x.col_stride, element_bytes, x.batch_stride};
  // The stride along an extent of one is arbitrary.
  if (view.width == 1) view.step = 1;
  if (view.lines == 1) view.pitch = ceil_div(view.width, ALIGNMENT) * ALIGNMENT;
  return view;
}

// What keeps TMA, and 16-byte loads, from reading a matrix.
static const char* obstacle(Lines view) {
  if (view.step != 1) return "does not have the layout that the kernel was built for";
  if ((uintptr_t)view.data % ALIGNMENT) return "does not start on a 16-byte boundary";
  if ((view.pitch | view.batch_pitch) * view.element_bytes % ALIGNMENT) return "has a stride that is not a multiple of 16 bytes";
  if (view.pitch < view.width) return "overlaps itself";
  return NULL;
}

static CutlassPluginStatus check_lines(const char* name, Lines view) {
  return obstacle(view) ? fail(CUTLASS_PLUGIN_UNSUPPORTED, "%s %s", name, obstacle(view)) : CUTLASS_PLUGIN_OK;
}

static LeanMatrix with_batch_stride(const CutlassPluginArgs* args, CutlassPluginMatrix x, const int64_t* stride) {
  return (LeanMatrix){x.data, x.row_stride, x.col_stride, kIsBatched && args->batches > 1 ? *stride : 0};
}

static LeanMatrix operand(const CutlassPluginArgs* args, int index) {
  return with_batch_stride(args, args->operands[index], &args->batch_strides[index]);
}

static CutlassPluginStatus read_weight(const CutlassPluginArgs* args, int index, int64_t n, Weight* weight) {
  const int64_t b_rows = kernel.is_sparse     ? ceil_div(args->k, 4) * 2
                         : kernel.b_bits == 4 ? ceil_div(args->k, INT4_CHUNK) * INT4_CHUNK / 2
                                              : args->k;
  weight->b = lines_of(operand(args, index), b_rows, n, !kernel.b_is_k_major, ceil_div(kernel.b_bits, 8));
  TRY(check_lines("b", weight->b));
  for (int i = 0; i < kernel.sides; i++) weight->sides[i] = operand(args, index + 1 + i);
  if (kernel.is_sparse) {
    const int64_t width = ceil_div(n, ATOM_ROWS) * ATOM_ROWS * ATOM_ROW_BYTES;
    weight->side_lines[0] = lines_of(weight->sides[0], ceil_div(args->k, ATOM_DEPTH), width, true, 1);
    TRY(check_lines("the metadata", weight->side_lines[0]));
  }
  for (int i = 0; kernel.group_size && i < kernel.sides; i++) {
    weight->side_lines[i] = lines_of(weight->sides[i], ceil_div(args->k, kernel.group_size), n, true, kernel.side_bytes);
    TRY(check_lines(i ? "the matrix of zeros" : "the matrix of scales", weight->side_lines[i]));
  }
  return CUTLASS_PLUGIN_OK;
}

static CutlassPluginStatus read_operands(const CutlassPluginArgs* args, Operands* parts) {
  int64_t shares = 0;
  for (int p = 0; p < kParts; p++) shares += kernel.parts[p];
  if (args->n % shares) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "N is not a multiple of %lld, the sum of the parts", (long long)shares);
  const Lines a = lines_of(operand(args, 0), args->m, args->k, kernel.a_is_k_major, kernel.a_bytes);
  TRY(check_lines("a", a));

  LeanMatrix out = with_batch_stride(args, args->out, &args->out_batch_stride);
  for (int p = 0, index = 1; p < kParts; p++) {
    Operands* part = &parts[p];
    part->n = args->n / shares * kernel.parts[p], part->a = a, part->outs[0] = out;
    for (int i = 0; i < kWeights; i++, index += 1 + kernel.sides) TRY(read_weight(args, index, part->n, &part->weights[i]));
    for (int i = 0; i < kernel.inputs; i++) part->inputs[i] = operand(args, index++);
    for (int i = 1; i < kOutputs; i++) part->outs[i] = operand(args, index++);
    out.data = (char*)out.data + part->n * out.col_stride * kernel.out_bytes[0];
  }
  return CUTLASS_PLUGIN_OK;
}

static void copy_to_mma_frame(LeanMatrix* to, const LeanMatrix* from, int count) {
  for (int i = 0; i < count; i++) {
    to[i] = from[i];
    if (kernel.swapped) to[i].row_stride = from[i].col_stride, to[i].col_stride = from[i].row_stride;
  }
}
