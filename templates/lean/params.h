// What the launcher hands to a lean kernel. Compiled as C on the host and as C++ on the device.
//
// A kernel computes lhs[rows, depth] x rhs[cols, depth]^T, with lhs on the MMA's M side. That is
// a x b, or its transpose when the operands are swapped. Everything here is in that frame.
#pragma once

// A gated kernel has two weights. Its outputs are the result, then what the epilogue stores. A kernel in parts
// takes one set of parameters for each, and deals its CTAs among them. kDelivered is the input that sm90/delivery.cuh
// brings, or -1.
enum { LEAN_FORM };
enum { LEAN_MAX_INPUTS = 8, LEAN_MAX_SIDES = 2 };  // a quantised weight's sides are its scales and zeros, and a sparse one's its metadata

typedef struct {
  alignas(64) char opaque[128];
} LeanTensorMap;

typedef struct {
  void* data;
  long long row_stride, col_stride, batch_stride;
} LeanMatrix;

typedef struct {
  LeanTensorMap a_map, b_maps[kWeights], out_maps[kOutputs], side_maps[kWeights][LEAN_MAX_SIDES];
  int rows, cols;
  int last_row, last_col;        // no tile starts beyond these
  int steps;                     // tiles along the depth; at least one for each split
  int tiles_down, tiles_across;  // a cluster's tiles count as one
  int band;                      // see scheduler.cuh
  int stage_bytes;               // what TMA delivers for each step
  int streams_weight;            // whether each part of b is read once
  int is_memory_bound;           // whether M is also so small that the MMAs mostly wait
  int out_is_mapped[kOutputs];   // whether TMA can address it
  int inputs_are_aligned;        // a bit for each that can be read 16 bytes at a time
  int batches;
  int a_varies, b_varies;        // by batch
  int first_cta, ctas;           // of this part
  int last_atom, atom_bytes;     // of a sparse weight's metadata: along the depth, and for one tile's rows
  LeanMatrix outs[kOutputs], sides[kWeights][LEAN_MAX_SIDES], inputs[LEAN_MAX_INPUTS];
  int delivered_is_mapped, delivered_varies;
  LeanTensorMap delivered_map;
} LeanParams;

typedef struct {
  unsigned side_pitches[LEAN_MAX_SIDES];  // in bytes, from one group to the next
  LeanMatrix codes, sides[LEAN_MAX_SIDES];
} LeanDecodeWeight;

typedef struct {
  int rows, cols, depth, tiles_across, first_cta;
  LeanDecodeWeight weights[kWeights];
  LeanMatrix activations, outs[kOutputs], inputs[LEAN_MAX_INPUTS];
} LeanDecodeParams;

// `lines` runs of `width` elements, each starting on 16 bytes. Metadata may be too wide for `width`, and does not use it.
typedef struct {
  const char* data;
  long long pitch;  // in bytes
  int width, lines;
} LeanLines;

typedef struct {
  int rows, cols, steps;
  int tiles_down, tiles_across, band;  // see sm80/tile.cuh
  int out_is_aligned;                  // whether it can take 16-byte stores
  LeanLines weight, activations, side_lines[LEAN_MAX_SIDES];  // sides only when they vary along K
  LeanMatrix out;
  LeanMatrix sides[LEAN_MAX_SIDES], inputs[LEAN_MAX_INPUTS];
} LeanAsyncParams;
