// The XLA FFI handlers. One pair serves every custom call: the `kernel` attribute says what to run.
#pragma once

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Error* mircuda_initialize(XLA_FFI_CallFrame* frame);
extern "C" XLA_FFI_Error* mircuda_execute(XLA_FFI_CallFrame* frame);
