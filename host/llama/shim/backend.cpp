// Starting ggml, and adding GPU backends to it from libraries.

#include "shim.h"

#include "common.h"
#include "gpu/module.h"
#include "guard.h"
#include "log.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <stdexcept>

namespace {

// ggml aborts the process when this returns, so throwing is the only way to survive an assert.
void on_abort(const char * message) {
    if (asserts_throw) {
        const std::string text = message;
        const size_t slash = text.rfind('/', text.find(": "));
        throw std::runtime_error(text.substr(slash == std::string::npos ? 0 : slash + 1));
    }
    std::fprintf(stderr, "%s\n", message);
}

} // namespace

void tl_init(void) {
    ggml_set_abort_callback(on_abort);
    // The helpers in common/ have a log of their own, which writes straight to stderr.
    common_log_set_verbosity_thold(-1);
    // It searches the working folder for backends only if it has none, and the CPU's is always linked in.
    llama_backend_init();
}

tl_load tl_backend_load(const char * path, ggml_log_callback on_log) {
    return guarded(TL_LOAD_FAILED, [&] {
        void * library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
        if (library == nullptr) {
            throw std::runtime_error(dlerror());
        }
        const auto interface = reinterpret_cast<decltype(&tapline_interface)>(dlsym(library, "tapline_interface"));
        const auto start = reinterpret_cast<decltype(&tapline_backend)>(dlsym(library, "tapline_backend"));
        if (interface == nullptr || start == nullptr || std::strcmp(interface(), TL_INTERFACE) != 0) {
            return TL_LOAD_FOREIGN;
        }
        const ggml_backend_reg_t backend = start(on_log, on_abort);
        if (backend == nullptr || ggml_backend_reg_dev_count(backend) == 0) {
            return TL_LOAD_NO_DEVICE;
        }
        ggml_backend_register(backend);
        return TL_LOAD_DONE;
    });
}

int32_t tl_performance_cores(void) {
    return caught<int32_t>(1, common_cpu_get_num_physical_cores);
}
