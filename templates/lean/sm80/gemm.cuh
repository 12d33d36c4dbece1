// The cp.async kernel, with the weight on the MMA's left. Every warp both loads and multiplies.
#pragma once

#include "lean/sm80/epilogue.cuh"

namespace lean {

// Weight is a DenseWeight, a MixedWeight or a SparseWeight, and Tokens is an Activations.
template <class Tile, class Weight, class Tokens, class Finisher>
class AsyncGemm {
  struct Stage {
    typename Tokens::Stage tokens;
    typename Weight::Stage weight;
  };

 public:
  union Shared {
    Stage stages[Tile::kStages];
    typename Finisher::Staging staging;
  };

  static LEAN_INLINE void run(const LeanAsyncParams& params, Shared& shared) {
    Coord origin;
    if constexpr (!kHasGroups) origin = Tile::origin_of_cta(params);
    else if (!find_tile<Tile::kOutRows, Tile::kCols>(params.routing, blockIdx.x, origin)) return;
    typename Tile::Accumulators acc = {};
    multiply(params, origin, shared.stages, acc);

    const Finisher epilogue(params, origin);
    __syncthreads();  // the accumulators take the stages' place
    epilogue.finish(acc, shared.staging);
  }

 private:
  // Registers run one chunk ahead: each fragment is read again as soon as its last use is issued. So a warp is done
  // with a stage before it multiplies that stage's last chunk, and one barrier there both frees it and publishes the next.
  static LEAN_INLINE void multiply(const LeanAsyncParams& params, Coord origin, Stage* stages, typename Tile::Accumulators& acc) {
    const typename Weight::Loader weight_loader(params, origin);
    const auto token_loader = Tokens::loader(params, origin);
    const int last_k_tile = params.k_tiles - 1;
    const auto load_whole = [&](Stage& stage, int k_tile) {
      weight_loader.template load<false>(stage.weight, k_tile, k_tile < last_k_tile);
      token_loader.template load<false>(stage.tokens, k_tile, k_tile < last_k_tile);
      commit_copies();
    };

    // The last tile along K goes first, which leaves the loop with none that K cuts short.
    weight_loader.template load<true>(stages->weight, last_k_tile, true);
    token_loader.template load<true>(stages->tokens, last_k_tile, true);
    commit_copies();
    _Pragma("unroll 1") for (int k_tile = 0; k_tile < Tile::kStages - 2; k_tile++) load_whole(stages[k_tile + 1], k_tile);

    typename Weight::Reader weights(params, origin, Tile::origin_of_warp());
    const Tokens activations(Tile::origin_of_warp());
    uint4 tokens[Tile::kGroups];
    wait_for_copies<Tile::kStages - 2>();
    LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++) weights.read(stages->weight, block, 0);
    LEAN_UNROLL for (int group = 0; group < Tile::kGroups; group++) tokens[group] = activations.read(stages->tokens, group, 0);
    typename Weight::Fragment upcoming = weights.fragment(0);

    int slot = 0, free_slot = Tile::kStages - 1, turn = 0;
    _Pragma("unroll 1") do {
      // Not straight after the barrier, since ptxas would then hold that chunk's reads back until the copies are issued.
      load_whole(stages[free_slot], turn + Tile::kStages - 2);
      LEAN_UNROLL for (int chunk = 0; chunk < Tile::kChunks; chunk++) {
        const int next = (chunk + 1) % Tile::kChunks;
        if (next == 0) {
          wait_for_copies<Tile::kStages - 2>();
          free_slot = slot;
          slot = slot == Tile::kStages - 1 ? 0 : slot + 1;
        }
        LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++) {
          const typename Weight::Fragment fragment = upcoming;
          weights.read(stages[slot].weight, block, next);
          upcoming = weights.fragment((block + 1) % Tile::kBlocks);
          LEAN_UNROLL for (int mma = 0; mma < Weight::kMmas; mma++)
            LEAN_UNROLL for (int group = 0; group < Tile::kGroups; group++) {
              Weight::multiply(fragment, tokens[group], mma, acc[block][group]);
              if (block == Tile::kBlocks - 1 && mma == Weight::kMmas - 1) tokens[group] = activations.read(stages[slot].tokens, group, next);
            }
        }
      }
    } while (++turn < params.k_tiles);
  }
};

}  // namespace lean
