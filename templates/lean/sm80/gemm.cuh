// The cp.async kernel, for a compressed weight on the MMA's left. Every warp both loads and multiplies.
#pragma once

#include "lean/sm80/epilogue.cuh"
#include "lean/sm80/operand.cuh"

namespace lean {

// Weight is a MixedWeight or a SparseWeight.
template <class Tile, class Weight, class Finisher>
class AsyncGemm {
  using Tokens = Activations<Tile, Weight::kIsInMmaOrder>;

  struct Stage {
    typename Tokens::Stage tokens;
    typename Weight::Stage weight;
  };

 public:
  union Shared {
    Stage ring[Tile::kStages];
    typename Finisher::Staging staging;
  };

  static LEAN_INLINE void run(const LeanAsyncParams& params, Shared& shared) {
    const Coord origin = Tile::origin_of_cta(params);
    typename Tile::Accumulators acc = {};
    multiply(params, origin, shared.ring, acc);

    const Finisher epilogue(params, origin);
    __syncthreads();  // the sums take the ring's place
    epilogue.finish(acc, shared.staging);
  }

 private:
  // Registers run one chunk ahead: each fragment is read again as soon as its last use is issued. So a warp is done
  // with a stage before it multiplies that stage's last chunk, and one barrier there both frees it and publishes the next.
  static LEAN_INLINE void multiply(const LeanAsyncParams& params, Coord origin, Stage* ring, typename Tile::Accumulators& acc) {
    const typename Weight::Loader weight_loader(params, origin.row);
    const typename Tokens::Stage::Loader token_loader(params.activations, origin.col);
    const int last_step = params.steps - 1;
    const auto load_whole = [&](Stage& stage, int step) {
      weight_loader.template load<false>(stage.weight, step, step < last_step);
      token_loader.template load<false>(stage.tokens, step, step < last_step);
      commit_copies();
    };

    // The last step goes first, which leaves the loop with none that K cuts short.
    weight_loader.template load<true>(ring->weight, last_step, true);
    token_loader.template load<true>(ring->tokens, last_step, true);
    commit_copies();
    _Pragma("unroll 1") for (int step = 0; step < Tile::kStages - 2; step++) load_whole(ring[step + 1], step);

    typename Weight::Reader weights(params, origin.row, Tile::origin_of_warp());
    const Tokens activations(Tile::origin_of_warp());
    uint4 tokens[Tile::kGroups];
    wait_for_copies<Tile::kStages - 2>();
    LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++) weights.read(ring->weight, block, 0);
    LEAN_UNROLL for (int group = 0; group < Tile::kGroups; group++) tokens[group] = activations.read(ring->tokens, group, 0);
    typename Weight::Fragment upcoming = weights.fragment(0);

    int slot = 0, free_slot = Tile::kStages - 1, turn = 0;
    _Pragma("unroll 1") do {
      // Not straight after the barrier, since ptxas would then hold that chunk's reads back until the copies are issued.
      load_whole(ring[free_slot], turn + Tile::kStages - 2);
      LEAN_UNROLL for (int chunk = 0; chunk < Tile::kChunks; chunk++) {
        const int next = (chunk + 1) % Tile::kChunks;
        if (next == 0) {
          wait_for_copies<Tile::kStages - 2>();
          free_slot = slot;
          slot = slot == Tile::kStages - 1 ? 0 : slot + 1;
        }
        LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++) {
          const typename Weight::Fragment fragment = upcoming;
          weights.read(ring[slot].weight, block, next);
          upcoming = weights.fragment((block + 1) % Tile::kBlocks);
          LEAN_UNROLL for (int mma = 0; mma < Weight::kMmas; mma++)
            LEAN_UNROLL for (int group = 0; group < Tile::kGroups; group++) {
              Weight::multiply(fragment, tokens[group], mma, acc[block][group]);
              if (block == Tile::kBlocks - 1 && mma == Weight::kMmas - 1) tokens[group] = activations.read(ring[slot].tokens, group, next);
            }
        }
      }
    } while (++turn < params.steps);
  }
};

}  // namespace lean
