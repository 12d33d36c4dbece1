// The functions that an epilogue expression may call, in fp32. NaN passes through, as in torch.
#pragma once

namespace pointwise {

__device__ inline float add(float x, float y) { return x + y; }
__device__ inline float mul(float x, float y) { return x * y; }
__device__ inline float relu(float x) { return x < 0.f ? 0.f : x; }
__device__ inline float gelu(float x) { return 0.5f * x * (1.f + erff(0.70710678f * x)); }

__device__ inline float gelu_tanh(float x) {
  return 0.5f * x * (1.f + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
}

// Two ulps of fp32 vanish in a 16-bit output, and IEEE division would put a call in the epilogue.
__device__ inline float silu(float x) { return __fdividef(x, 1.f + expf(-x)); }

}  // namespace pointwise
