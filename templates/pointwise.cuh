// Helpers for the epilogue functions of cutlass_backend/spec/functions.py, in fp32. NaN and infinity behave as in torch.
// Each is good to a few ulps. IEEE division or square roots would put a call in the epilogue.
#pragma once

namespace pointwise {

#define POINTWISE_INSTRUCTION_1(name, instruction)       \
  __device__ inline float name(float x) {                \
    asm(instruction " %0, %0;" : "+f"(x));               \
    return x;                                            \
  }
#define POINTWISE_INSTRUCTION_2(name, instruction)       \
  __device__ inline float name(float x, float y) {       \
    asm(instruction " %0, %0, %1;" : "+f"(x) : "f"(y));  \
    return x;                                            \
  }

POINTWISE_INSTRUCTION_1(sqrt_approx, "sqrt.approx.f32")
POINTWISE_INSTRUCTION_1(rsqrt_approx, "rsqrt.approx.f32")
POINTWISE_INSTRUCTION_1(flushed_exp2, "ex2.approx.ftz.f32")
POINTWISE_INSTRUCTION_1(flushed_reciprocal, "rcp.approx.ftz.f32")
POINTWISE_INSTRUCTION_2(div_full, "div.full.f32")
POINTWISE_INSTRUCTION_2(min_nan, "min.NaN.f32")
POINTWISE_INSTRUCTION_2(max_nan, "max.NaN.f32")

__device__ inline float infinity() { return __int_as_float(0x7f800000); }
__device__ inline float store(float& kept, float x) { return kept = x; }

__device__ inline float round_to_bf16(float x) {
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(reinterpret_cast<unsigned&>(x)) : "f"(x));
  return x;
}

__device__ inline float round_to_fp16(float x) {
  asm("{ .reg .f16 half; cvt.rn.f16.f32 half, %0; cvt.f32.f16 %0, half; }" : "+f"(x));
  return x;
}

// A quarter is taken out of both sides, so that a subnormal result survives the flush.
__device__ inline float sigmoid_of_log2(float x) { return 0.25f * flushed_reciprocal(0.25f + flushed_exp2(-x - 2.f)); }
__device__ inline float fast_sigmoid(float x) { return sigmoid_of_log2(1.44269504f * x); }

// (1 + tanh(u)) / 2 is sigmoid(2u).
__device__ inline float fast_gelu_tanh(float x) { return x * sigmoid_of_log2(x * fmaf(x * x, 0.102943240f, 2.30220819f)); }

// The logarithm of the normal distribution's tail is nearly a parabola, so a polynomial and one exponential give it
// to 2e-8, in half of erff's instructions and without the cancellation in 1 + erf. Beyond the fit it keeps falling.
__device__ inline float fast_gelu(float x) {
  const float t = fabsf(x);
  float log2_tail = fmaf(t, -1.83797393e-6f, 2.80654282e-5f);
  log2_tail = fmaf(t, log2_tail, -1.36300019e-4f);
  log2_tail = fmaf(t, log2_tail, -2.45944401e-4f);
  log2_tail = fmaf(t, log2_tail, 7.18829166e-3f);
  log2_tail = fmaf(t, log2_tail, -5.2568958e-2f);
  log2_tail = fmaf(t, log2_tail, -0.459189119f);
  log2_tail = fmaf(t, log2_tail, -1.1511068f);
  const float tail = flushed_exp2(fmaf(t, log2_tail, -1.f));
  return x * (x > 0.f ? 1.f - tail : tail);
}

}  // namespace pointwise
