// Stands in for kernel.so. It copies its outputs from the file FAKE_ANSWER, and then commits FAKE_FAULT.
// Before each matrix, the file has its index among the operands, or -1 for the output, the size of its elements, and its width.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "abi.h"

static int commits(const char* fault) { return getenv("FAKE_FAULT") && !strcmp(getenv("FAKE_FAULT"), fault); }

CutlassPluginStatus cutlass_plugin_launch(const CutlassPluginArgs* args) {
  static int launches;
  uint16_t* out = args->out.data;
  if (commits("once") && launches++) return CUTLASS_PLUGIN_OK;
  FILE* answer = fopen(getenv("FAKE_ANSWER"), "rb");
  if (!answer) return CUTLASS_PLUGIN_OK;
  for (struct { int64_t index, bytes, width; } head; fread(&head, sizeof head, 1, answer);) {
    const CutlassPluginMatrix matrix = head.index < 0 ? args->out : args->operands[head.index];
    const int64_t batch_stride = head.index < 0 ? args->out_batch_stride : args->batch_strides[head.index];
    for (int64_t batch = 0; batch < args->batches; batch++)
      for (int64_t row = 0; row < args->m; row++)
        fread((char*)matrix.data + (batch * batch_stride + row * matrix.row_stride) * head.bytes, head.bytes, head.width, answer);
    if (commits("before_store") && head.index >= 0) ((uint16_t*)matrix.data)[-1] = 0;
  }
  fclose(answer);

  if (commits("before")) out[-1] = 0;
  if (commits("after")) out[(args->m - 1) * args->out.row_stride + args->n] = 0;
  if (commits("between")) out[args->n] = 0;
  if (commits("operand")) *(uint16_t*)args->operands[1].data ^= 0x0101;
  if (commits("workspace")) memset(args->workspace, 0, args->workspace_bytes + 2);
  if (commits("late") && launches++) out[-1] = 0;
  if (commits("race") && launches++) out[0] ^= 1;
  return commits("launch") ? CUTLASS_PLUGIN_DRIVER_ERROR : CUTLASS_PLUGIN_OK;
}

CutlassPluginStatus cutlass_plugin_load(int32_t device) { return CUTLASS_PLUGIN_OK; }
uint64_t cutlass_plugin_workspace_size(const CutlassPluginArgs* args) { return 64; }
const char* cutlass_plugin_last_error(void) { return "the fake launch failed"; }
