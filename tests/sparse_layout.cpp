// Prints where CUTLASS's sm90 sparse kernels expect the nibble of each group of four, row by row.
#include <cstdio>

#include <cute/tensor.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cutlass/gemm/collective/builders/sm90_sparse_config.inl>

template <class Element>
void print_nibbles(int n, int k) {
  using Config = cutlass::Sm90GemmSparseConfig<cute::sparse_elem<2, Element>, cute::GMMA::Major::K,
                                               cute::sparse_elem<8, uint8_t>, cute::Int<128>>;
  const auto layout = Config::fill_layoutE(cute::make_shape(n, 1, k, 1));
  for (int row = 0; row < n; row++)
    for (int col = 0; col < k; col += 4) printf("%d ", int(layout(row, col, 0) / 4));
  printf("\n");
}

int main() {
  print_nibbles<cutlass::float_e4m3_t>(130, 264);
  print_nibbles<cutlass::bfloat16_t>(130, 264);
}
