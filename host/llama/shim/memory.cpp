// What models and contexts hold in memory, and giving back some of it.

#include "shim.h"

#include "gguf.h"
#include "ggml-cpp.h"
#include "guard.h"
#include "llama-context.h"
#include "llama-ext.h"
#include "llama-kv-cache-iswa.h"
#include "llama-model.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <typeinfo>

namespace {

// The cache of the layers that have a sliding window, if they have one of their own and a position takes one cell.
llama_kv_cache * window_cache(const llama_context * context) {
    llama_memory_i * memory = llama_get_memory(context);
    const bool has_one = memory != nullptr && typeid(*memory) == typeid(llama_kv_cache_iswa) &&
                         llama_get_model(context)->hparams.n_pos_per_embd() == 1;
    return has_one ? static_cast<llama_kv_cache_iswa *>(memory)->get_swa() : nullptr;
}

} // namespace

bool tl_list_weights(const char * path, void * user,
                     void (*take)(void * user, const char * part, const ggml_tensor * tensor, size_t offset)) {
    return guarded(false, [&] {
        std::string part = path;
        for (int index = 0, parts = 1; index < parts; index++) {
            if (index > 0) {
                char prefix[4096], name[4096];
                require(llama_split_prefix(prefix, sizeof(prefix), path, 0, parts) > 0, "it is not the first part");
                llama_split_path(name, sizeof(name), prefix, index, parts);
                part = name;
            }
            ggml_context * descriptions = nullptr;
            const gguf_context_ptr file(gguf_init_from_file(part.c_str(), {true, &descriptions}));
            require(file != nullptr, "its header cannot be read");
            const ggml_context_ptr owner(descriptions);
            if (const int64_t key = gguf_find_key(file.get(), "split.count"); index == 0 && key >= 0) {
                parts = gguf_get_val_u16(file.get(), key);
            }
            const ggml_tensor * tensor = ggml_get_first_tensor(descriptions);
            for (int64_t number = 0; tensor != nullptr; number++) {
                take(user, part.c_str(), tensor, gguf_get_data_offset(file.get()) + gguf_get_tensor_offset(file.get(), number));
                tensor = ggml_get_next_tensor(descriptions, const_cast<ggml_tensor *>(tensor));
            }
        }
        return true;
    });
}

size_t tl_model_bytes(const llama_model * model, ggml_backend_dev_t gpu) {
    size_t sum = 0;
    for (const auto & [type, bytes] : model->memory_breakdown()) {
        ggml_backend_dev_t device = ggml_backend_buft_is_host(type) ? nullptr : ggml_backend_buft_get_device(type);
        const bool is_cpu = device == nullptr || ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU;
        sum += (is_cpu ? nullptr : device) == gpu ? bytes : 0;
    }
    return sum;
}

tl_buffers tl_context_buffers(const llama_context * context) {
    tl_buffers buffers = {};
    for (const auto & [type, bytes] : llama_get_memory_breakdown(context)) {
        buffers.cache += bytes.context;
        buffers.compute += bytes.compute;
    }
    if (const llama_kv_cache * cache = window_cache(context)) {
        for (const auto & [type, bytes] : cache->memory_breakdown()) {
            buffers.window += bytes;
        }
    }
    return buffers;
}

void tl_context_slide(llama_context * context) {
    llama_kv_cache * cache = window_cache(context);
    const llama_pos window = llama_model_n_swa(llama_get_model(context));
    for (llama_seq_id sequence = 0; cache != nullptr && sequence < llama_seq_id(llama_n_seq_max(context)); sequence++) {
        const llama_pos first = cache->seq_pos_max(sequence) + 1 - window;
        if (first > 0 && cache->seq_pos_min(sequence) < first) {
            cache->seq_rm(sequence, 0, first);
        }
    }
}

void tl_trim_heap(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}
