// Which token of a sequence each cell of the KV cache holds.

#include "shim.h"

#include "guard.h"
#include "llama-context.h"
#include "llama-kv-cache-iswa.h"
#include "llama-kv-cache.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"
#include "llama-model.h"

#include <algorithm>
#include <tuple>
#include <vector>

namespace {

const llama_kv_cache * cache_of(const llama_memory_i * memory, bool slides) {
    if (const auto * hybrid = dynamic_cast<const llama_memory_hybrid *>(memory)) {
        return hybrid->get_mem_attn();
    }
    if (const auto * hybrid = dynamic_cast<const llama_memory_hybrid_iswa *>(memory)) {
        return cache_of(hybrid->get_mem_attn(), slides);
    }
    if (const auto * both = dynamic_cast<const llama_kv_cache_iswa *>(memory)) {
        return slides ? both->get_swa() : both->get_base();
    }
    return dynamic_cast<const llama_kv_cache *>(memory);
}

} // namespace

bool tl_cell_tokens(const llama_context * context, int32_t layer, llama_seq_id sequence, int32_t * tokens, size_t count) {
    return guarded(false, [&] {
        const llama_hparams & sizes = llama_get_model(context)->hparams;
        const llama_kv_cache * cache = cache_of(llama_get_memory(context), sizes.is_swa(layer));
        require(cache != nullptr, "the model's kind of cache does not say which token a key belongs to");
        const llama_kv_cells & cells = cache->get_cells(sequence);
        std::vector<std::tuple<llama_pos, llama_pos, llama_pos, uint32_t>> held;
        for (const auto & [position, cell] : cells.seq_pos_get(sequence)) {
            require(cell < count, "a token's keys are outside those that attention reads");
            held.emplace_back(position, cells.ext_get(cell).y, cells.ext_get(cell).x, cell);
        }
        // With M-RoPE the rows of an image share a position, so tokens are counted. Such a cache must still be whole.
        const bool counts = sizes.n_pos_per_embd() > 1;
        require(!counts || held.empty() || std::get<0>(held[0]) == 0, "the cache has lost the sequence's first tokens");
        std::sort(held.begin(), held.end());
        std::fill_n(tokens, count, -1);
        for (size_t number = 0; number < held.size(); number++) {
            tokens[std::get<3>(held[number])] = counts ? int32_t(number) : std::get<0>(held[number]);
        }
        return true;
    });
}
