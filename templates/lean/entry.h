// The entry points that all lean kernels share. Each kind of kernel supplies `launch_in_context`.
#pragma once

#include "lean/operands.h"

static CutlassPluginStatus launch_in_context(const CutlassPluginArgs* args, const Operands* parts, const Module* module);

// In tiles. A wave of `clusters` reads the fewest bytes when it covers a square of the output.
static inline int band_height(int tiles_down, int clusters, int height, int width) {
  int band = 1;
  while (band < tiles_down && (int64_t)band * band * height < (int64_t)clusters * width) band++;
  return ceil_div(tiles_down, (tiles_down + band / 2) / band);
}

static CutlassPluginStatus enqueue(const CutlassPluginArgs* args, const Module* module, int clusters, void* params) {
  CUlaunchAttribute pdl = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                           .value.programmaticStreamSerializationAllowed = 1};
  CUlaunchConfig config = launch_config(clusters);
  config.hStream = args->stream;
  config.attrs = &pdl;
  config.numAttrs = args->flags & CUTLASS_PLUGIN_PDL && !kernel.ptx;  // code for sm80 has no wait
  TRY_DRIVER(cuLaunchKernelEx, &config, module->function, &params, NULL);
  return CUTLASS_PLUGIN_OK;
}

CutlassPluginStatus cutlass_plugin_launch(const CutlassPluginArgs* args) {
  if (args->m == 0 || args->n == 0 || (kIsBatched && args->batches == 0)) return CUTLASS_PLUGIN_OK;
  TRY(check_extents(args));
  Operands parts[kParts];
  TRY(read_operands(args, parts));

  TRY(cutlass_plugin_load(args->device));
  const Module* module;
  TRY(module_for(args, &module));
  CUcontext current;
  TRY_DRIVER(cuCtxGetCurrent, &current);
  if (current == module->context) return launch_in_context(args, parts, module);

  TRY_DRIVER(cuCtxPushCurrent, module->context);
  CutlassPluginStatus status = launch_in_context(args, parts, module);
  driver.cuCtxPopCurrent(&current);
  return status;
}

// Splits of K are summed in shared memory, so launches share no scratch.
uint64_t cutlass_plugin_workspace_size(const CutlassPluginArgs* args) {
  (void)args;
  return 0;
}

const char* cutlass_plugin_last_error(void) { return last_error; }
