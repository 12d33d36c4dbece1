// What the launcher hands to a lean kernel. Compiled as C on the host and as C++ on the device.
//
// A kernel computes lhs[rows, depth] x rhs[cols, depth]^T, with lhs on the MMA's M side. That is
// a x b, or its transpose when the operands are swapped. Everything here is in that frame.
#pragma once

// The rendered source defines these constants:
//   kWeights    2 for a gated kernel, and otherwise 1
//   kOutputs    the result, plus the intermediates that the epilogue stores
//   kParts      how many GEMMs are fused horizontally; each has its own parameters and its share of the CTAs
//   kIsBatched
//   kResidual   the epilogue input that TMA loads through the mainloop's pipeline, or -1
//   kHasGroups, kHasGroupsAlongK, kIsGathered, kIsBlockScaled
//               as in GemmSpec
//   kCopiesTokens  whether an sm90 kernel loads `a` by cp.async, in place of TMA
//   kRunsInputs, kPeriodicInputs  a bit for each epilogue input that has that Broadcast
enum { LEAN_CONSTANTS };
enum { kHasOffsets = kHasGroups || kHasGroupsAlongK, kHasBatchAxis = kIsBatched || kHasOffsets };
// A weight's auxiliary ("aux") operands are its scales and zero points, or its 2:4 metadata.
enum { LEAN_MAX_INPUTS = 8, LEAN_MAX_AUX = 2, LEAN_MAX_CONSUMER_WARPS = 8, LEAN_NORM_THREADS = 512 };

typedef struct {
  alignas(64) char opaque[128];
} LeanTensorMap;

typedef struct {
  void* data;
  long long row_stride, col_stride;
  union {
    long long batch_stride;
    long long period;  // of an input that broadcasts over a part of M: the length of a run, or its number of rows
  };
} LeanMatrix;

// Which rows of `a` a tile takes, and their scales, for a grouped or block-scaled kernel. This is not in the MMA's frame.
typedef struct {
  const int *offsets, *indices;
  int groups, extent;                   // the offsets divide M, or K
  int channel_tiles, most_token_tiles;  // along N, and a bound on those along M; a cluster's tiles count as one
  const char* a;
  unsigned a_pitch;  // in bytes
  int a_rows, a_row_bytes, k_blocks;
  LeanMatrix a_scales;
} LeanRouting;

// See sm90/stream_k.cuh.
typedef struct {
  int tiles;          // that are divided along K; they come first
  int share, longer;  // each cluster takes `share` of their k-tiles, and the first `longer` clusters one more
  float* partials;
  unsigned long long *flags, ready;
} LeanStreamK;

typedef struct {
  LeanTensorMap a_map, b_maps[kWeights], out_maps[kOutputs], aux_maps[kWeights][LEAN_MAX_AUX];
  int rows, cols;
  int last_row, last_col;        // no tile starts beyond these
  int k_tiles;                   // tiles along K; at least one for each split
  int tiles_down, tiles_across;  // a cluster's tiles count as one
  int raster_group;              // its height in tiles; see sm90/scheduler.cuh
  int stage_bytes;               // what TMA loads into each stage
  int streams_weight;            // whether each element of b is read only once
  int is_memory_bound;           // whether M is also so small that the MMAs mostly wait
  int out_is_mapped[kOutputs];   // whether TMA can address the output
  int inputs_are_aligned;        // a bit for each input that can be read 16 bytes at a time
  int batches;
  int a_varies, b_varies;        // whether the operand differs between batches
  int first_cta, ctas;           // of this GEMM, among those that are fused horizontally
  int last_atom, atom_bytes;     // of a sparse weight's metadata: along the depth, and for one tile's rows
  LeanMatrix outs[kOutputs], aux[kWeights][LEAN_MAX_AUX], inputs[LEAN_MAX_INPUTS];
  int residual_is_mapped, residual_varies;
  union {  // no kernel has both
    LeanTensorMap residual_map;
    LeanRouting routing;
  };
  LeanStreamK stream_k;
} LeanParams;

typedef struct {
  unsigned code_pitch, scale_pitches[LEAN_MAX_AUX];  // in bytes, from one row to the next, and from one group to the next
  LeanMatrix codes, aux[LEAN_MAX_AUX];
} LeanDecodeWeight;

typedef struct {
  int rows, cols, depth, tiles_across, first_cta;
  int row_step;  // from one of a CTA's tiles to its next, with a prologue
  LeanDecodeWeight weights[kWeights];
  LeanMatrix activations, outs[kOutputs], inputs[LEAN_MAX_INPUTS];
} LeanDecodeParams;

// See norm.cuh and sm80/prologue.cuh. Each matrix has a token in a contiguous column.
typedef struct {
  LeanMatrix norm_weight, residual, sum;
  int token_bytes;  // from one token to the next in the decode kernel's shared memory
} LeanPrologueParams;

typedef struct {
  LeanPrologueParams prologue;
  LeanMatrix activations, normalized;
  int depth;
} LeanNormParams;

// `height` rows of `width` contiguous elements, each starting on 16 bytes. Metadata may be too wide for `width`, and does not use it.
typedef struct {
  const char* data;
  long long pitch;  // in bytes
  int width, height;
} LeanPitched;

typedef struct {
  int rows, cols, k_tiles;
  int tiles_down, tiles_across, raster_group;  // see sm80/tile.cuh
  int out_is_aligned;                          // whether the output can take 16-byte stores
  int first_cta;                               // of this GEMM, among those that are fused horizontally
  LeanPitched weight, activations, aux_views[LEAN_MAX_AUX];  // aux_views only for those that vary along K
  LeanMatrix out;
  LeanMatrix aux[LEAN_MAX_AUX], inputs[LEAN_MAX_INPUTS];
  // Only a gated or grouped kernel uses these.
  LeanPitched second_weight, second_aux_views[LEAN_MAX_AUX];
  LeanMatrix second_aux[LEAN_MAX_AUX];
  long long group_pitches[kWeights];  // of the codes
  LeanRouting routing;
} LeanAsyncParams;
