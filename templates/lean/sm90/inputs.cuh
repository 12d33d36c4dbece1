// Readers for an epilogue's inputs. Each is made before the mainloop, which hides its loads, and
// `at` then gives the four values that match a thread's accumulators in one group of columns.
// Inputs need no alignment. Reads past an edge are clamped to it.
#pragma once

#include "lean/groups.cuh"
#include "lean/pairs.cuh"
#include "lean/sm90/subtile.cuh"

namespace lean {

// A reader that cannot hold its whole input is told to `fetch` each subtile, and to `advance` to it before its use.
template <class Tile, int Slot>
struct Unbuffered {
  LEAN_INLINE void fetch(int) {}
  LEAN_INLINE void advance(int, SubtileBuffer<Tile, 2>) {}
};

// One value for each row; with a stride of zero, a scalar.
template <class Tile, class Element, int Slot>
struct PerRow : Unbuffered<Tile, Slot> {
  Element held[Tile::kBlocks][2];

  LEAN_INLINE PerRow(const LeanParams& params, Coord warp) {
    const LeanMatrix& input = params.inputs[Slot];
    LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++)
      LEAN_UNROLL for (int half = 0; half < 2; half++) {
        const int row = min(warp.row + 64 * block + 8 * half + lane_index() / 4, params.rows - 1);
        held[block][half] = start_of<Element>(input, warp.batch)[(Tile::kSwapped ? row : source_row(params.routing, row)) * input.row_stride];
      }
  }

  LEAN_INLINE float4 at(int block, int) const {
    const float upper = float(held[block][0]), lower = float(held[block][1]);
    return {upper, upper, lower, lower};
  }
};

// One value for each column. The warp holds the vector once, two of every 64 columns in each lane,
// and shuffles it to where it is needed: a few registers, and no shared memory or barrier.
template <class Tile, class Element, int Slot>
struct PerColumn : Unbuffered<Tile, Slot> {
  static constexpr int kSpans = (Tile::kOutCols + 63) / 64;
  Element held[kSpans][2];

  LEAN_INLINE PerColumn(const LeanParams& params, Coord warp) {
    const LeanMatrix& input = params.inputs[Slot];
    LEAN_UNROLL for (int span = 0; span < kSpans; span++)
      LEAN_UNROLL for (int i = 0; i < 2; i++) {
        const int col = min(warp.col + 64 * span + 2 * lane_index() + i, params.cols - 1);
        held[span][i] = start_of<Element>(input, warp.batch)[(Tile::kSwapped ? source_row(params.routing, col) : col) * input.col_stride];
      }
  }

  LEAN_INLINE float4 at(int, int group) const {
    const Element* pair = held[group / 8];
    const int holder = group % 8 * 4 + lane_index() % 4;
    float left, right;
    if constexpr (sizeof(Element) == 2) {
      const uint32_t bits = __shfl_sync(~0u, pair[0].raw() | uint32_t(pair[1].raw()) << 16, holder);
      left = float(Element::bitcast(uint16_t(bits))), right = float(Element::bitcast(uint16_t(bits >> 16)));
    } else {
      left = __shfl_sync(~0u, float(pair[0]), holder), right = __shfl_sync(~0u, float(pair[1]), holder);
    }
    return {left, right, left, right};
  }
};

// The base of the readers for matrices, which may have any strides.
template <class Tile, class Element, int Slot>
class MatrixInput {
 protected:
  LEAN_INLINE MatrixInput(const LeanParams& params, Coord warp) : params_(params), warp_(warp) {}

  // Offsets are from the warp's origin. A run of `height` by `width` that starts there is moved back inside the matrix.
  LEAN_INLINE const Element& read(int down, int across, int height = 1, int width = 1) const {
    const int row = min(warp_.row + down, params_.rows - height), col = min(warp_.col + across, params_.cols - width);
    const LeanMatrix& input = params_.inputs[Slot];
    if constexpr (Tile::kSwapped) return element_of<Element>(input, row, row_of_input<Slot>(input, col), warp_.batch);
    else return element_of<Element>(input, row_of_input<Slot>(input, row), col, warp_.batch);
  }

  const LeanParams& params_;
  Coord warp_;
};

// Reads each element as it is used, having brought the tile into L2 during the mainloop.
template <class Tile, class Element, int Slot>
struct PerElement : MatrixInput<Tile, Element, Slot>, Unbuffered<Tile, Slot> {
  LEAN_INLINE PerElement(const LeanParams& params, Coord warp) : MatrixInput<Tile, Element, Slot>(params, warp) {
    constexpr int kRun = 32 / sizeof(Element);  // a sector
    constexpr int kRunsDown = Tile::kSwapped ? (Tile::kSubtileRows + kRun - 1) / kRun : Tile::kSubtileRows;
    constexpr int kRunsAcross = Tile::kSwapped ? Tile::kOutCols : (Tile::kOutCols + kRun - 1) / kRun;
    _Pragma("unroll 1") for (unsigned i = lane_index(); i < Tile::kBlocks * kRunsDown * kRunsAcross; i += 32) {
      const int across = i % kRunsAcross, down = i / kRunsAcross % kRunsDown, block = i / (kRunsAcross * kRunsDown);
      const Element& first = Tile::kSwapped ? this->read(64 * block + down * kRun, across) : this->read(64 * block + down, across * kRun);
      asm volatile("prefetch.global.L2 [%0];" :: "l"(&first));
    }
  }

  LEAN_INLINE float4 at(int block, int group) const {
    const int row = 64 * block + lane_index() / 4, col = 8 * group + lane_index() % 4 * 2;
    return {float(this->read(row, col)), float(this->read(row, col + 1)), float(this->read(row + 8, col)), float(this->read(row + 8, col + 1))};
  }
};

// For the residual that ResidualLoader brings through the mainloop's pipeline.
template <class Tile, class Element, int Slot>
class TmaResidual {
 public:
  LEAN_INLINE TmaResidual(const LeanParams&, Coord) {}

  LEAN_INLINE void fetch(int) {}
  LEAN_INLINE void advance(int subtile, SubtileBuffer<Tile, 2> residual) { residual.read(pairs_, Tile::cols_in_subtile(subtile)); }

  LEAN_INLINE float4 at(int, int group) const {
    const float2 upper = Pairs<Element>::widen(pairs_[group % 8 * 2]), lower = Pairs<Element>::widen(pairs_[group % 8 * 2 + 1]);
    return {upper.x, upper.y, lower.x, lower.y};
  }

 private:
  uint32_t pairs_[Tile::kSubtileCols / 4];
};

// For other 16-bit matrices. A subtile is made of 8x8 blocks, and a quad takes one contiguous vector from each of four: a lane
// loads all 16 bytes of one, and then trades with the other three. A quarter of the loads means a quarter of L1's time.
template <class Tile, class Element, int Slot>
class Vectorized : MatrixInput<Tile, Element, Slot> {
  static constexpr int kLoads = Tile::kSwapped ? Tile::kSubtileCols / 16 : (Tile::kSubtileCols + 31) / 32 * 2;

  struct alignas(16) Vector {
    uint32_t pairs[4];
  };

 public:
  LEAN_INLINE Vectorized(const LeanParams& params, Coord warp) : MatrixInput<Tile, Element, Slot>(params, warp) {}

  // A whole tile at once is slower, and so is prefetching it into L2.
  LEAN_INLINE void fetch(int subtile) {
    if (this->params_.inputs_are_aligned >> Slot & 1) load<true>(subtile);
    else load<false>(subtile);
  }

  LEAN_INLINE void advance(int, SubtileBuffer<Tile, 2>) {
    LEAN_UNROLL for (int i = 0; i < kLoads; i++) held_[i] = transposed_in_quad(next_[i]);
  }

  LEAN_INLINE float4 at(int, int group) const {
    const float2 upper = pair(group % 8, 0), lower = pair(group % 8, 1);
    return {upper.x, upper.y, lower.x, lower.y};
  }

 private:
  template <bool IsAligned>
  LEAN_INLINE void load(int subtile) {
    const int first_row = Tile::row_of_subtile(subtile), first_col = Tile::col_of_subtile(subtile);
    constexpr int kDown = Tile::kSwapped, kAcross = !Tile::kSwapped;  // along a vector
    const int quad = lane_index() / 4, member = lane_index() % 4;
    LEAN_UNROLL for (int i = 0; i < kLoads; i++) {
      if (first_col + (Tile::kSwapped ? 16 * i : i / 2 * 32) >= Tile::kOutCols) break;
      const int row = first_row + (Tile::kSwapped ? member % 2 * 8 : i % 2 * 8 + quad);
      const int col = first_col + (Tile::kSwapped ? 16 * i + member / 2 * 8 + quad : i / 2 * 32 + member * 8);
      if constexpr (IsAligned) {
        next_[i] = reinterpret_cast<const Vector&>(this->read(row, col, 1 + 7 * kDown, 1 + 7 * kAcross));
      } else {
        const auto bits = [&](int j) -> uint32_t { return this->read(row + j * kDown, col + j * kAcross).raw(); };
        LEAN_UNROLL for (int j = 0; j < 4; j++) next_[i].pairs[j] = bits(2 * j) | bits(2 * j + 1) << 16;
      }
    }
  }

  // Pair j of lane i becomes pair i of lane j.
  static LEAN_INLINE Vector transposed_in_quad(Vector vector) {
    LEAN_UNROLL for (int distance = 1; distance <= 2; distance++)
      LEAN_UNROLL for (int i = 0; i < 4; i++) {
        if (i & distance) continue;
        uint32_t &low = vector.pairs[i], &high = vector.pairs[i + distance];
        const bool is_high = lane_index() & distance;
        const uint32_t traded = __shfl_xor_sync(~0u, is_high ? low : high, distance);
        low = is_high ? traded : low, high = is_high ? high : traded;
      }
    return vector;
  }

  LEAN_INLINE float2 pair(int group, int half) const {
    uint32_t bits;
    if constexpr (Tile::kSwapped)
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(bits) : "r"(held_[group / 2].pairs[group % 2 * 2 + half]));
    else
      bits = held_[group / 4 * 2 + half].pairs[group % 4];
    return Pairs<Element>::widen(bits);
  }

  Vector held_[kLoads], next_[kLoads] = {};
};

// Loads a residual (one full 16-bit input of the epilogue) by TMA through the mainloop's pipeline, in further stages after
// a tile's last one along K. The loads start under the last MMAs, and bypass L1, which is too small beside the pipeline
// to keep many in flight. A stage holds as many subtiles as fit, each with a buffer for every warp.
template <class Tile, class Pipeline, class Stage>
class ResidualLoader {
  using Buffer = SubtileBuffer<Tile, 2>;
  using State = typename Pipeline::State;
  static constexpr int kWarps = Tile::kConsumerWarps, kBufferBytes = Buffer::kRows * Buffer::kCols * 2;
  static constexpr int kBarrier = 2;  // the warpgroups take turns on 0 and 1
  static constexpr int kSubtiles = kResidual < 0 ? 0 : Tile::kSubtiles;
  static constexpr int kSubtilesPerStage = kResidual < 0 ? 1 : sizeof(Stage) / (kWarps * kBufferBytes);
  static_assert(kResidual < 0 || !Tile::kPingPong, "a stage that one warpgroup held through its epilogue would stall the other");

 public:
  LEAN_INLINE ResidualLoader(const LeanParams& params, Stage* stages, Pipeline& pipeline, State& state)
      : params_(params), stages_(stages), pipeline_(pipeline), state_(state) {}

  // Producer. If TMA cannot address the matrix, the stages arrive empty.
  LEAN_INLINE void load(Coord tile) {
    const int loaded_warps = params_.residual_is_mapped ? kWarps : 0;
    uint64_t* barrier;
    LEAN_UNROLL for (int subtile = 0; subtile < kSubtiles; subtile++) {
      if (starts_stage(subtile)) barrier = pipeline_.acquire(state_, loaded_warps * warp_bytes_from(subtile));
      _Pragma("unroll 1") for (int warp = 0; warp < loaded_warps; warp++) {
        const Coord origin = {tile.row + Tile::first_row_of_warp(warp) + Tile::row_of_subtile(subtile), tile.col + Tile::col_of_subtile(subtile),
                              tile.batch * params_.residual_varies};
        buffer(subtile, warp).load_boxes(&params_.residual_map, Tile::cols_in_subtile(subtile), origin, barrier);
      }
      if (ends_stage(subtile)) state_.advance();
    }
  }

  // Consumer: waits for its part of a subtile, which starts at `origin`.
  LEAN_INLINE Buffer open(int subtile, Coord origin) const {
    const Buffer own = buffer(subtile, threadIdx.x / 32);
    if constexpr (kResidual >= 0) {
      if (starts_stage(subtile)) pipeline_.wait(state_);
      if (!params_.residual_is_mapped) {
        // Other warps may have read a weight's codes from these bytes, and only one lane of each arrives on the pipeline's barrier.
        if (subtile == 0) cutlass::arch::NamedBarrier::sync(32 * kWarps, kBarrier);
        own.load_elements(params_, params_.inputs[kResidual], Tile::cols_in_subtile(subtile), origin);
      }
    }
    return own;
  }

  // Consumer: once it has written the subtile's results, whose fence also puts its reads before TMA's next writes.
  LEAN_INLINE void close(int subtile) {
    if (kResidual < 0 || !ends_stage(subtile)) return;
    pipeline_.release(state_.stage);
    state_.advance();
  }

 private:
  static constexpr bool starts_stage(int subtile) { return subtile % kSubtilesPerStage == 0; }
  static constexpr bool ends_stage(int subtile) { return starts_stage(subtile + 1) || subtile + 1 == kSubtiles; }

  static LEAN_INLINE int warp_bytes_from(int first_subtile) {
    int cols = 0;
    LEAN_UNROLL for (int i = 0; i < kSubtilesPerStage; i++) cols += first_subtile + i < kSubtiles ? Tile::cols_in_subtile(first_subtile + i) : 0;
    return Buffer::kRows * cols * 2;
  }

  LEAN_INLINE Buffer buffer(int subtile, int warp) const {
    return {reinterpret_cast<char*>(&stages_[state_.stage]) + (subtile % kSubtilesPerStage * kWarps + warp) * kBufferBytes};
  }

  const LeanParams& params_;
  Stage* stages_;
  Pipeline& pipeline_;
  State& state_;
};

}  // namespace lean
