#include "module.h"

extern "C" ggml_backend_reg_t TL_REGISTRY();

const char * tapline_interface() {
    return TL_INTERFACE;
}

ggml_backend_reg_t tapline_backend(ggml_log_callback on_log, ggml_abort_callback_t on_abort) {
    ggml_log_set(on_log, nullptr);
    ggml_set_abort_callback(on_abort);
    return TL_REGISTRY();
}
