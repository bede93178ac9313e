// What a GPU backend's library exports.
#pragma once

#include "ggml-backend.h"

extern "C" {

// The TL_INTERFACE that the library was built with. Nothing else may be called unless it is tapline's own.
const char * tapline_interface();

// Starts the backend. The library has its own copy of ggml's core, which gets tapline's handlers here.
ggml_backend_reg_t tapline_backend(ggml_log_callback on_log, ggml_abort_callback_t on_abort);
}
