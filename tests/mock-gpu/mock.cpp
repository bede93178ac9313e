// GPUs that compute on the CPU, for testing what tapline does around a GPU. Their memory is not the host's as far as
// ggml knows, and their work is queued and done only when somebody waits, so a read that comes too early gets old values.
//
// MOCK_GPUS     Each GPU's memory in bytes, with commas between.
// MOCK_BACKEND  The backend's name. Default: CUDA.
// MOCK_TAKEN    The bytes of each GPU that another program holds.
// MOCK_FAIL_AT  From the graph with this number on, nothing is computed and only the log says so, as with Metal.
// MOCK_FAIL_IF  The same happens while this file exists.
// MOCK_MEET     If set, the first graph of each GPU waits until every GPU is computing one.

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "ggml-impl.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <sstream>
#include <string>
#include <thread>
#include <unistd.h>
#include <utility>
#include <vector>

namespace {

const char * setting(const char * name, const char * otherwise) {
    return std::getenv(name) != nullptr ? std::getenv(name) : otherwise;
}

struct Gpu {
    std::string name;
    size_t total = 0;
    std::atomic<size_t> used{std::stoull(setting("MOCK_TAKEN", "0"))};
    std::atomic<bool> has_computed{false};
    ggml_backend_device device = {};
    ggml_backend_buffer_type memory = {}, pinned = {};
};

std::deque<Gpu> gpus;
std::atomic<long> graphs{0};

struct Stream {
    Gpu & gpu;
    ggml_backend_t cpu;
    std::vector<std::function<void()>> queue;
    bool has_computed = false;
};

Gpu & gpu_of(ggml_backend_dev_t device) {
    return *static_cast<Gpu *>(device->context);
}

Stream & stream_of(ggml_backend_t backend) {
    return *static_cast<Stream *>(backend->context);
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    Gpu & gpu = gpu_of(type->device);
    if (gpu.used + size > gpu.total) {
        GGML_LOG_ERROR("allocate: the mock GPU is out of memory\n");
        return nullptr;
    }
    gpu.used += size;
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
    static const auto free_on_cpu = buffer->iface.free_buffer;
    buffer->buft = type;
    buffer->iface.free_buffer = [](ggml_backend_buffer_t buffer) {
        gpu_of(buffer->buft->device).used -= buffer->size;
        free_on_cpu(buffer);
    };
    return buffer;
}

void meet(Gpu & gpu) {
    if (std::getenv("MOCK_MEET") == nullptr || gpu.has_computed.exchange(true)) {
        return;
    }
    for (int tries = 0; !std::all_of(gpus.begin(), gpus.end(), [](Gpu & it) { return it.has_computed.load(); }); tries++) {
        if (tries == 2000) {
            GGML_LOG_ERROR("meet: the other GPUs never computed at the same time\n");
            return;
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
}

void compute(Stream & stream, ggml_cgraph graph) {
    const auto is_computed = [](ggml_tensor * node) { return (node->flags & GGML_TENSOR_FLAG_COMPUTE) != 0; };
    if (std::none_of(graph.nodes, graph.nodes + graph.n_nodes, is_computed)) {
        return;
    }
    meet(stream.gpu);
    stream.has_computed = true;
    if (graphs++ >= std::stol(setting("MOCK_FAIL_AT", "1000000000")) || access(setting("MOCK_FAIL_IF", ""), F_OK) == 0) {
        GGML_LOG_ERROR("compute: the mock GPU's command buffer failed\n");
        return;
    }
    for (ggml_tensor ** node = graph.nodes; node < graph.nodes + graph.n_nodes; node++) {
        if ((*node)->op == GGML_OP_MUL_MAT && std::strcmp((*node)->name, "result_output") == 0) {
            GGML_LOG_DEBUG("mock: logits of %d rows\n", int((*node)->ne[1]));
        } else if (std::strcmp((*node)->name, "l_out-0") == 0) {
            const bool in_f32 = std::any_of(graph.nodes, node, [](ggml_tensor * it) {
                return std::strncmp(it->name, "ffn_up", 6) == 0 && ggml_get_op_params_i32(it, 0) == GGML_PREC_F32;
            });
            GGML_LOG_DEBUG("mock: pass of %d rows%s\n", int((*node)->ne[1]), in_f32 ? ", summed in f32" : "");
        }
    }
    ggml_backend_graph_compute(stream.cpu, &graph);
}

ggml_backend_t start(ggml_backend_dev_t device, const char *) {
    static ggml_guid guid = {'m', 'o', 'c', 'k'};
    ggml_backend_i calls = {};
    calls.get_name = [](ggml_backend_t backend) { return stream_of(backend).gpu.name.c_str(); };
    calls.free = [](ggml_backend_t backend) {
        ggml_backend_free(stream_of(backend).cpu);
        delete &stream_of(backend);
        delete backend;
    };
    calls.graph_compute = [](ggml_backend_t backend, ggml_cgraph * graph) {
        stream_of(backend).queue.push_back([backend, graph = *graph] { compute(stream_of(backend), graph); });
        return GGML_STATUS_SUCCESS;
    };
    calls.get_tensor_async = [](ggml_backend_t backend, const ggml_tensor * tensor, void * to, size_t offset, size_t size) {
        stream_of(backend).queue.push_back([=] { ggml_backend_tensor_get(tensor, to, offset, size); });
    };
    calls.synchronize = [](ggml_backend_t backend) {
        for (const auto & work : std::exchange(stream_of(backend).queue, {})) {
            work();
        }
        if (std::exchange(stream_of(backend).has_computed, false)) {
            GGML_LOG_DEBUG("mock: waited\n");
        }
    };
    const ggml_backend_t cpu = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(cpu, 1);
    return new ggml_backend{&guid, calls, device, new Stream{gpu_of(device), cpu, {}}};
}

void add_gpu(ggml_backend_reg_t registry, size_t total) {
    Gpu & gpu = gpus.emplace_back();
    gpu.name = ggml_backend_reg_name(registry) + std::to_string(gpus.size() - 1);
    gpu.total = total;

    ggml_backend_device_i calls = {};
    calls.get_name = [](ggml_backend_dev_t device) { return gpu_of(device).name.c_str(); };
    calls.get_description = [](ggml_backend_dev_t) { return "mock"; };
    calls.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    calls.get_memory = [](ggml_backend_dev_t device, size_t * free, size_t * total) {
        *total = gpu_of(device).total;
        *free = *total - gpu_of(device).used;
    };
    calls.get_props = [](ggml_backend_dev_t device, ggml_backend_dev_props * properties) {
        properties->name = ggml_backend_dev_name(device);
        properties->description = "mock";
        properties->type = GGML_BACKEND_DEVICE_TYPE_GPU;
        ggml_backend_dev_memory(device, &properties->memory_free, &properties->memory_total);
    };
    calls.init_backend = start;
    calls.get_buffer_type = [](ggml_backend_dev_t device) { return &gpu_of(device).memory; };
    calls.get_host_buffer_type = [](ggml_backend_dev_t device) { return &gpu_of(device).pinned; };
    calls.supports_op = [](ggml_backend_dev_t, const ggml_tensor * node) {
        return ggml_backend_dev_supports_op(ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0), node);
    };
    calls.supports_buft = [](ggml_backend_dev_t device, ggml_backend_buffer_type_t type) { return type == &gpu_of(device).memory; };
    gpu.device = {calls, registry, &gpu};

    gpu.pinned = {ggml_backend_cpu_buffer_type()->iface, &gpu.device, nullptr};
    gpu.pinned.iface.get_name = [](ggml_backend_buffer_type_t) { return "pinned"; };
    gpu.memory = gpu.pinned;
    gpu.memory.iface.get_name = [](ggml_backend_buffer_type_t type) { return gpu_of(type->device).name.c_str(); };
    gpu.memory.iface.alloc_buffer = allocate;
    gpu.memory.iface.is_host = nullptr;
}

} // namespace

extern "C" ggml_backend_reg_t mock_registry() {
    static ggml_backend_reg registry = {GGML_BACKEND_API_VERSION, {}, nullptr};
    registry.iface.get_name = [](ggml_backend_reg_t) { return setting("MOCK_BACKEND", "CUDA"); };
    registry.iface.get_device_count = [](ggml_backend_reg_t) { return gpus.size(); };
    registry.iface.get_device = [](ggml_backend_reg_t, size_t index) { return &gpus[index].device; };
    std::istringstream sizes(setting("MOCK_GPUS", ""));
    for (std::string size; std::getline(sizes, size, ',');) {
        add_gpu(&registry, std::stoull(size));
    }
    return &registry;
}
