// How every library reports a failure. Compiled as C and as C++.
#pragma once

#include <stdarg.h>
#include <stdio.h>

#include "abi.h"

static __thread char last_error[256];

__attribute__((format(printf, 2, 3)))
static CutlassPluginStatus fail(CutlassPluginStatus status, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(last_error, sizeof last_error, format, values);
  va_end(values);
  return status;
}

#define TRY(expression)                          \
  do {                                           \
    CutlassPluginStatus status_ = (expression);  \
    if (status_) return status_;                 \
  } while (0)

static CutlassPluginStatus check_extents(const CutlassPluginArgs* args) {
  if (args->k == 0) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "K is zero");
  if (args->m > CUTLASS_PLUGIN_MAX_EXTENT || args->n > CUTLASS_PLUGIN_MAX_EXTENT || args->k > CUTLASS_PLUGIN_MAX_EXTENT)
    return fail(CUTLASS_PLUGIN_UNSUPPORTED, "an extent is above %d", CUTLASS_PLUGIN_MAX_EXTENT);
  return CUTLASS_PLUGIN_OK;
}
