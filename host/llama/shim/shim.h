// The llama.cpp calls that can throw, or that have C++ linkage, behind a C interface.
//
// A call that throws returns null, false or TL_THREW, and leaves its message in tl_take_error().
#pragma once

#include "llama.h"
#ifdef TL_MEDIA
#include "mtmd.h"
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum { TL_THREW = -2147483647 - 1 };

enum tl_memory {
    TL_MEMORY_NONE,
    TL_MEMORY_PLAIN,
    TL_MEMORY_SLIDING,
    TL_MEMORY_OTHER,
};

enum tl_load {
    TL_LOAD_DONE,
    TL_LOAD_NO_DEVICE,
    // The library was built for another version.
    TL_LOAD_FOREIGN,
    TL_LOAD_FAILED,
};

// A context's buffers on all devices, in bytes. `window` is the part of `cache` that could shrink to a sliding window.
struct tl_buffers {
    size_t cache;
    size_t window;
    size_t compute;
};

// What a LoRA adds to a matrix: scale * B A. `a` is null if it adds nothing.
struct tl_low_rank {
    const struct ggml_tensor * a;
    const struct ggml_tensor * b;
    float scale;
};

// Call once, before anything else.
void tl_init(void);

// Adds the GPU backend in a library. The library stays loaded.
enum tl_load tl_backend_load(const char * path, ggml_log_callback on_log);

// The variant of the CPU backend that is in use.
const char * tl_cpu_variant(void);
// The variants that this CPU can run, best first. Null past the last.
const char * tl_cpu_runnable_variant(size_t index);

// On macOS, the number of performance cores.
int32_t tl_performance_cores(void);

// Returns freed memory to the system, where the allocator would keep it.
void tl_trim_heap(void);

// This thread's last exception, or "". Valid until the thread's next call of this function.
const char * tl_take_error(void);

// Calls `take` for each tensor of a GGUF and of its further parts, without reading the weights.
// It is given the part's path, the tensor's description, and where in that part its data begins.
bool tl_list_weights(const char * path, void * user,
                     void (*take)(void * user, const char * part, const struct ggml_tensor * tensor, size_t offset));

// The bytes of weights on a GPU or, if that is null, on the host.
size_t tl_model_bytes(const struct llama_model * model, ggml_backend_dev_t gpu);

struct llama_model * tl_model_load(const char * path, struct llama_model_params params);

// The model frees it.
struct llama_adapter_lora * tl_lora_load(struct llama_model * model, const char * path);

bool tl_lora_apply(struct llama_context * context, struct llama_adapter_lora ** adapters, size_t count, float * scales);

// Reads a control vector as llama.cpp's own tools do, and calls `take` for each layer that the file has.
bool tl_control_vector(const char * path, void * user, void (*take)(void * user, size_t layer, const float * values, size_t width));

// Null past the last device that holds weights. The CPU is not listed.
ggml_backend_dev_t tl_model_device(const struct llama_model * model, int32_t index);

int32_t tl_tokenize(const struct llama_vocab * vocab, const char * text, int32_t length,
                    llama_token * tokens, int32_t capacity, bool add_special, bool parse_special);

int32_t tl_token_to_piece(const struct llama_vocab * vocab, llama_token token, char * piece, int32_t capacity);

struct llama_context * tl_context_new(struct llama_model * model, struct llama_context_params params);

enum tl_memory tl_context_memory(const struct llama_context * context);

// The number of backend splits in the graph that was last scheduled.
int32_t tl_context_splits(const struct llama_context * context);

struct tl_buffers tl_context_buffers(const struct llama_context * context);

// Frees the cells that sliding-window layers will not look at again. llama.cpp never reuses one that sequences share.
void tl_context_slide(struct llama_context * context);

// Every sequence's cache, to a file and back into a context that is large enough.
bool tl_context_save(struct llama_context * context, int descriptor);
bool tl_context_restore(struct llama_context * context, int descriptor);

// Call it when the evaluation callback wants a node. If it returns a backend, ggml will show the node without waiting
// for that backend. Call tl_restore_wait after the pass, in case ggml never got that far.
ggml_backend_t tl_skip_wait(const struct llama_context * context, struct ggml_tensor * node);
void tl_restore_wait(void);

// Like tl_decode for a causal model and one micro-batch. Of the rows that the batch flags, only those with these
// `count` numbers get logits, which are written to `logits`.
int32_t tl_decode_narrow(struct llama_context * context, struct llama_batch batch, const int32_t * rows, size_t count,
                         float * logits);

// Null if the model has no tensor of this name.
const struct ggml_tensor * tl_model_tensor(const struct llama_model * model, const char * name);
struct tl_low_rank tl_lora_factors(struct llama_adapter_lora * adapter, float scale, const struct ggml_tensor * weights);

// A scheduler for tl_multiply over the context's backends. Free it before the context.
ggml_backend_sched_t tl_scheduler_new(struct llama_context * context);
// Multiplies `heads` times `count` rows with a tensor, which has one matrix or one for each group of heads.
bool tl_multiply(ggml_backend_sched_t scheduler, ggml_backend_sched_eval_callback on_node, void * user,
                 const struct ggml_tensor * weights, const struct tl_low_rank * adapters, size_t adapter_count,
                 const float * rows, int64_t count, int64_t heads, float * products);

// For each of the first `count` cells of a layer's cache, the number of the sequence's token that it holds, or -1.
bool tl_cell_tokens(const struct llama_context * context, int32_t layer, llama_seq_id sequence, int32_t * tokens, size_t count);

// Runs the encoder of a model that has one, and the decoder otherwise.
int32_t tl_decode(struct llama_context * context, struct llama_batch batch);

struct llama_sampler * tl_sampler_dry(const struct llama_vocab * vocab, float multiplier, float base,
                                      int32_t allowed_length, int32_t last_n, const char ** breakers, size_t count);

// Lazy if `trigger`, a pattern, is not null.
struct llama_sampler * tl_sampler_grammar(const struct llama_vocab * vocab, const char * gbnf, const char * root,
                                          const char * trigger);

struct llama_sampler * tl_sampler_clone(const struct llama_sampler * sampler);

bool tl_sampler_apply(struct llama_sampler * sampler, llama_token_data_array * candidates);

bool tl_sampler_accept(struct llama_sampler * sampler, llama_token token);

// The result is valid until the thread's next call of this function.
const char * tl_json_schema_to_grammar(const char * schema);

// How a chat template writes calls of some tools, which are a JSON list in OpenAI's form.
typedef struct tl_tool_format tl_tool_format;
tl_tool_format * tl_tool_format_new(const char * source, const char * tools, bool is_parallel, bool is_required);
void tl_tool_format_free(tl_tool_format * format);
// These two return JSON, which is valid until the thread's next call of either. The second gives `content` and `calls`.
// The first gives `openers`, the texts that begin a call, and two grammars: `whole`, of a whole message if calls are
// required, and `calls`, of the calls alone. They share their rules' names, but only `whole` has the arguments' schemas.
const char * tl_tool_format_grammar(const tl_tool_format * format);
const char * tl_tool_format_read(const tl_tool_format * format, const char * answer, size_t length);

// llama.cpp's drafting by a second context, which must outlive it, as must the first.
struct tl_drafter;

// A sequence to draft for: the token that is about to be fed, and its position.
struct tl_draft_request {
    llama_seq_id sequence;
    llama_pos position;
    llama_token token;
    int32_t most;
};

// Gives a node to a kernel of ours if there is a better one than ggml's. Call it before each time that it is computed.
void tl_choose_kernel(struct ggml_tensor * node, bool is_exact);
// Whether products of weights on the CPU can be ours. They need the weights as a model's file has them.
bool tl_can_take_products(void);
// If ggml would look a node's GELU up in its f16 table, or round its tokens to 8 bits, has it computed plainly in f32 instead.
void tl_avoid_rounding(struct ggml_tensor * node);
// A node's operation, whoever computes it.
enum ggml_op tl_node_op(const struct ggml_tensor * node);
// One of the first eight parameters of that operation.
float tl_node_parameter(const struct ggml_tensor * node, int32_t index);

// Whether `helper` can draft for `target`. Call it before creating the helper's context.
bool tl_draft_fits(const struct llama_model * target, const struct llama_model * helper, bool mtp);
struct tl_drafter * tl_drafter_new(struct llama_context * target, struct llama_context * helper, bool mtp,
                                   int32_t tokens);
void tl_drafter_free(struct tl_drafter * drafter);
// Shows it the batch that the target has just decoded, with one sequence to a row.
bool tl_drafter_process(struct tl_drafter * drafter, struct llama_batch batch);
bool tl_drafter_draft(struct tl_drafter * drafter, const struct tl_draft_request * requests, size_t count);
// The sequence's latest draft, valid until the next.
const llama_token * tl_drafter_result(const struct tl_drafter * drafter, llama_seq_id sequence, size_t * count);
void tl_drafter_accept(struct tl_drafter * drafter, llama_seq_id sequence, uint16_t accepted);

// Writes up to `most` tokens that followed an earlier occurrence of the last `length`, and returns their number.
size_t tl_ngram_draft(const llama_token * tokens, size_t count, uint16_t length, uint16_t most, llama_token * out);

#ifdef TL_MEDIA
mtmd_context * tl_projector_new(const char * path, const struct llama_model * model,
                                struct mtmd_context_params params);
bool tl_projector_split(const mtmd_context * projector, const mtmd_bitmap * bitmap, mtmd_input_chunks * chunks);
bool tl_projector_encode(mtmd_context * projector, const mtmd_input_chunk * chunk);
#endif

#ifdef __cplusplus
}
#endif
