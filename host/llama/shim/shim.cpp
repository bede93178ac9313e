#include "shim.h"

#include "guard.h"
#include "json-schema-to-grammar.h"
#include "llama-context.h"
#include "llama-ext.h"
#include "llama-grammar.h"
#include "llama-kv-cache-iswa.h"
#include "llama-kv-cache.h"
#include "window.h"

#include <cstring>
#include <ctime>
#include <stdexcept>
#include <string>
#include <typeinfo>
#include <vector>

namespace {

// Finds left recursion, which llama.cpp misses behind a rule that is empty only by way of another,
// and then follows until memory runs out. It also follows every way to begin a rule, one by one.
class LeftRecursion {
  public:
    explicit LeftRecursion(const llama_grammar_rules & rules) : rules(rules), states(rules.size(), UNSEEN), ways(rules.size(), 1) {}

    // Whether the rule can match nothing. Throws if it can reach itself having matched nothing.
    bool may_be_empty(size_t id) {
        if (states[id] == ENTERED) {
            throw std::runtime_error("a rule is left-recursive, or repeats something that may be empty");
        }
        if (states[id] == UNSEEN) {
            states[id] = ENTERED;
            bool any_empty = false;
            bool at_start = true;
            for (const llama_grammar_element & element : rules[id]) {
                if (element.type == LLAMA_GRETYPE_END || element.type == LLAMA_GRETYPE_ALT) {
                    any_empty |= at_start;
                    at_start = true;
                } else {
                    const bool begins_with_rule = at_start && element.type == LLAMA_GRETYPE_RULE_REF;
                    at_start = begins_with_rule && may_be_empty(element.value);
                    ways[id] += begins_with_rule ? ways[element.value] : 0;
                }
            }
            if (ways[id] > 100000) {
                throw std::runtime_error("a rule has over 100000 ways to begin");
            }
            states[id] = any_empty ? MAY_BE_EMPTY : NEVER_EMPTY;
        }
        return states[id] == MAY_BE_EMPTY;
    }

  private:
    enum State { UNSEEN, ENTERED, MAY_BE_EMPTY, NEVER_EMPTY };
    const llama_grammar_rules & rules;
    std::vector<State> states;
    std::vector<size_t> ways;
};

double thread_seconds() {
    timespec now = {};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return double(now.tv_sec) + double(now.tv_nsec) / 1e9;
}

// An ambiguous grammar's readings multiply with each token, on the thread that decodes for everyone.
template <typename Call> bool within_time(const llama_sampler * sampler, Call call) noexcept {
    return guarded(false, [&] {
        const bool is_grammar = std::strcmp(llama_sampler_name(sampler), "grammar") == 0;
        const double start = is_grammar ? thread_seconds() : 0;
        call();
        if (is_grammar && thread_seconds() - start > 2) {
            throw std::runtime_error("the grammar took over 2 s for one token; it has too many readings of this text");
        }
        return true;
    });
}

// llama.cpp prints a grammar's syntax error to stderr and reports only that there was one. This throws it.
void check_grammar(const llama_vocab * vocab, const char * gbnf) {
    while (*gbnf != '\0' && std::strchr(" \t\r\n#", *gbnf) != nullptr) {
        gbnf += *gbnf == '#' ? std::strcspn(gbnf, "\r\n") : 1;
    }
    llama_grammar_parser parser(vocab);
    while (*gbnf != '\0') {
        gbnf = parser.parse_rule(gbnf);
    }
    for (const auto & [name, id] : parser.symbol_ids) {
        if (id >= parser.rules.size() || parser.rules[id].empty()) {
            throw std::runtime_error("the rule `" + name + "` is not defined");
        }
    }
    LeftRecursion search(parser.rules);
    for (size_t id = 0; id < parser.rules.size(); id++) {
        search.may_be_empty(id);
    }
}

} // namespace

const char * tl_take_error(void) {
    thread_local std::string taken;
    taken.clear();
    taken.swap(last_error);
    return taken.c_str();
}

llama_model * tl_model_load(const char * path, llama_model_params params) {
    return guarded<llama_model *>(nullptr, [&] { return window::read(llama_model_load_from_file(path, params)); });
}

ggml_backend_dev_t tl_model_device(const llama_model * model, int32_t index) {
    return index < llama_model_n_devices(model) ? llama_model_get_device(model, index) : nullptr;
}

int32_t tl_tokenize(const llama_vocab * vocab, const char * text, int32_t length,
                    llama_token * tokens, int32_t capacity, bool add_special, bool parse_special) {
    return guarded<int32_t>(TL_THREW, [&] {
        return llama_tokenize(vocab, text, length, tokens, capacity, add_special, parse_special);
    });
}

int32_t tl_token_to_piece(const llama_vocab * vocab, llama_token token, char * piece, int32_t capacity) {
    return guarded<int32_t>(TL_THREW, [&] { return llama_token_to_piece(vocab, token, piece, capacity, 0, true); });
}

llama_context * tl_context_new(llama_model * model, llama_context_params params) {
    return guarded<llama_context *>(nullptr, [&] { return window::apply(llama_init_from_model(model, params)); });
}

tl_memory tl_context_memory(const llama_context * context) {
    const llama_memory_i * memory = llama_get_memory(context);
    if (memory == nullptr) {
        return TL_MEMORY_NONE;
    }
    if (typeid(*memory) == typeid(llama_kv_cache)) {
        return llama_model_n_swa(llama_get_model(context)) > 0 ? TL_MEMORY_SLIDING : TL_MEMORY_PLAIN;
    }
    return typeid(*memory) == typeid(llama_kv_cache_iswa) ? TL_MEMORY_SLIDING : TL_MEMORY_OTHER;
}

int32_t tl_context_splits(const llama_context * context) {
    return ggml_backend_sched_get_n_splits(context->get_sched());
}

llama_sampler * tl_sampler_dry(const llama_vocab * vocab, float multiplier, float base,
                               int32_t allowed_length, int32_t last_n, const char ** breakers, size_t count) {
    return guarded<llama_sampler *>(nullptr, [&] {
        return llama_sampler_init_dry(vocab, multiplier, base, allowed_length, last_n, breakers, count);
    });
}

llama_sampler * tl_sampler_grammar(const llama_vocab * vocab, const char * gbnf, const char * root,
                                   const char * trigger) {
    return guarded<llama_sampler *>(nullptr, [&] {
        check_grammar(vocab, gbnf);
        return trigger == nullptr
            ? llama_sampler_init_grammar(vocab, gbnf, root)
            : llama_sampler_init_grammar_lazy_patterns(vocab, gbnf, root, &trigger, 1, nullptr, 0);
    });
}

llama_sampler * tl_sampler_clone(const llama_sampler * sampler) {
    return guarded<llama_sampler *>(nullptr, [&] { return llama_sampler_clone(sampler); });
}

bool tl_sampler_apply(llama_sampler * sampler, llama_token_data_array * candidates) {
    return within_time(sampler, [&] { llama_sampler_apply(sampler, candidates); });
}

bool tl_sampler_accept(llama_sampler * sampler, llama_token token) {
    return within_time(sampler, [&] { llama_sampler_accept(sampler, token); });
}

const char * tl_json_schema_to_grammar(const char * schema) {
    thread_local std::string grammar;
    return guarded<const char *>(nullptr, [&] {
        grammar = json_schema_to_grammar(common_json::parse(schema), true);
        return grammar.c_str();
    });
}
