// A launch's operands as a lean kernel sees them, and whether it can read them.
#pragma once

#include <stdalign.h>

#include "lean/module.h"
#include "lean/params.h"

enum { ALIGNMENT = 16, OUT_BYTES = 2, INT4_CHUNK = 32 };
enum { ATOM_ROWS = 64, ATOM_DEPTH = 128, ATOM_ROW_BYTES = 16 };  // of a sparse weight's metadata

// `lines` runs of `width` elements, `pitch` elements apart.
typedef struct {
  void* data;
  int64_t width, lines, step, pitch;
  int element_bytes;
} Lines;

typedef struct {
  Lines a, b, sides[LEAN_MAX_SIDES];  // sides only when they vary along K
} Operands;

static int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

static Lines lines_of(CutlassPluginMatrix matrix, int64_t rows, int64_t cols, bool row_major, int element_bytes) {
  Lines view = row_major ? (Lines){matrix.data, cols, rows, matrix.col_stride, matrix.row_stride, element_bytes}
                         : (Lines){matrix.data, rows, cols, matrix.row_stride, matrix.col_stride, element_bytes};
  // The stride along an extent of one is arbitrary.
  if (view.width == 1) view.step = 1;
  if (view.lines == 1) view.pitch = ceil_div(view.width, ALIGNMENT) * ALIGNMENT;
  return view;
}

// What keeps TMA, and 16-byte loads, from reading a matrix.
static const char* obstacle(Lines view) {
  if (view.step != 1) return "does not have the layout that the kernel was built for";
  if ((uintptr_t)view.data % ALIGNMENT) return "does not start on a 16-byte boundary";
  if (view.pitch * view.element_bytes % ALIGNMENT) return "has a stride that is not a multiple of 16 bytes";
  if (view.pitch < view.width) return "overlaps itself";
  return NULL;
}

static CutlassPluginStatus check_lines(const char* name, Lines view) {
  return obstacle(view) ? fail(CUTLASS_PLUGIN_UNSUPPORTED, "%s %s", name, obstacle(view)) : CUTLASS_PLUGIN_OK;
}

static CutlassPluginStatus read_operands(const CutlassPluginArgs* args, Operands* operands) {
  const int64_t b_rows = kernel.is_sparse     ? ceil_div(args->k, 4) * 2
                         : kernel.b_bits == 4 ? ceil_div(args->k, INT4_CHUNK) * INT4_CHUNK / 2
                                              : args->k;
  operands->a = lines_of(args->operands[0], args->m, args->k, kernel.a_is_k_major, kernel.a_bytes);
  operands->b = lines_of(args->operands[1], b_rows, args->n, !kernel.b_is_k_major, ceil_div(kernel.b_bits, 8));
  TRY(check_lines("a", operands->a));
  TRY(check_lines("b", operands->b));
  if (kernel.is_sparse) {
    const int64_t width = ceil_div(args->n, ATOM_ROWS) * ATOM_ROWS * ATOM_ROW_BYTES;
    operands->sides[0] = lines_of(args->operands[2], ceil_div(args->k, ATOM_DEPTH), width, true, 1);
    TRY(check_lines("the metadata", operands->sides[0]));
  }
  for (int i = 0; kernel.group_size && i < kernel.sides; i++) {
    operands->sides[i] = lines_of(args->operands[2 + i], ceil_div(args->k, kernel.group_size), args->n, true, kernel.side_bytes);
    TRY(check_lines(i ? "the matrix of zeros" : "the matrix of scales", operands->sides[i]));
  }
  return CUTLASS_PLUGIN_OK;
}

static LeanMatrix in_mma_frame(CutlassPluginMatrix matrix) {
  return kernel.swapped ? (LeanMatrix){matrix.data, matrix.col_stride, matrix.row_stride}
                        : (LeanMatrix){matrix.data, matrix.row_stride, matrix.col_stride};
}

static void copy_sides_and_inputs(const CutlassPluginArgs* args, LeanMatrix* sides, LeanMatrix* inputs) {
  for (int i = 0; i < kernel.sides; i++) sides[i] = in_mma_frame(args->operands[2 + i]);
  for (int i = 0; i < kernel.inputs; i++) inputs[i] = in_mma_frame(args->operands[2 + kernel.sides + i]);
}
