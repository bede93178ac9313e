// GELU on the CPU in f32, in its erf and tanh forms, alone or as a gate.
//
// ggml looks the tanh form up in a table of f16 values, which puts rows some 1e-3 off, and computes the erf form one value
// at a time. This kernel is within 3e-7 times its input of either, and gives a value the same bits wherever it lies.

#include "kernel.h"

#include "ggml-impl.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace {

#ifdef __AVX512F__
constexpr int64_t LANES = 16;
#elif defined(__AVX2__)
constexpr int64_t LANES = 8;
#else
constexpr int64_t LANES = 4;
#endif
using Lanes = float __attribute__((vector_size(LANES * sizeof(float))));
using Words = int32_t __attribute__((vector_size(LANES * sizeof(int32_t))));

// Beyond it, GELU is 0 or its input, to within 1e-8.
constexpr float EDGE = 6;
// The tanh form is x/2 * (1 + tanh(SLOPE * (x + CUBIC * x^3))).
constexpr float SLOPE = 0.7978845608f, CUBIC = 0.044715f;

// For arguments from -80 to 80, as 2^n * e^rest.
Lanes exponential(Lanes x) {
    // The conversion rounds towards zero, so it is given a positive number.
    const Words biased = __builtin_convertvector(x * 1.442695041f + 127.5f, Words);
    const Lanes n = __builtin_convertvector(biased - 127, Lanes);
    // ln 2 is in two parts, of which the first has so few bits that its product is exact.
    const Lanes rest = x - n * 0.693359375f + n * 2.12194440e-4f;
    Lanes sum = Lanes{} + 1.0f / 5040;
    for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1.0f, 1.0f}) {
        sum = sum * rest + term;
    }
    return sum * Lanes(biased << 23);
}

Lanes clamped(Lanes x) {
    const Lanes edge = Lanes{} + EDGE, below = x < edge ? x : edge;
    return below > -edge ? below : -edge;
}

// A true zero spares the next product from numbers so small that the CPU slows down.
Lanes weighted(Lanes x, Lanes weight) {
    return x < -EDGE ? Lanes{} : x * weight;
}

Lanes tanh_form(Lanes x) {
    const Lanes near = clamped(x);
    return weighted(x, 1 / (1 + exponential(-2 * SLOPE * near * (1 + CUBIC * near * near))));
}

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun.
Lanes erf_form(Lanes x) {
    const Lanes near = clamped(x), z = (near < 0 ? -near : near) * 0.7071067812f, t = 1 / (1 + 0.3275911f * z);
    Lanes sum = {};
    for (const float term : {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
        sum = (sum + term) * t;
    }
    const Lanes tail = 0.5f * sum * exponential(-z * z);
    return weighted(x, near < 0 ? tail : 1 - tail);
}

// The definition as it is written, for runs that check the above.
Lanes plain_tanh_form(Lanes x) {
    for (int64_t lane = 0; lane < LANES; lane++) {
        const float value = x[lane];
        x[lane] = 0.5f * value * (1 + std::tanh(SLOPE * value * (1 + CUBIC * value * value)));
    }
    return x;
}

float * row(const ggml_tensor * tensor, int64_t index) {
    return reinterpret_cast<float *>(static_cast<char *>(tensor->data) + index * tensor->nb[1]);
}

// A gated node has what its gate multiplies in a second operand, or in the other half of each row.
template <Lanes FORM(Lanes), bool IS_SWAPPED> void compute(ggml_tensor * node, int thread, int threads, void *) {
    const ggml_tensor *first = node->src[0], *second = node->src[1];
    const int64_t width = node->ne[0], rows = ggml_nrows(node);
    const bool has_halves = first->ne[0] != width;
    for (int64_t index = rows * thread / threads; index < rows * (thread + 1) / threads; index++) {
        const float * inputs = row(first, index) + (has_halves && IS_SWAPPED ? width : 0);
        const float * factors = has_halves          ? row(first, index) + (IS_SWAPPED ? 0 : width)
                                : second != nullptr ? row(second, index)
                                                    : nullptr;
        float * results = row(node, index);
        const auto apply = [&](int64_t at, size_t bytes) __attribute__((always_inline)) {
            Lanes x = {}, factor = Lanes{} + 1;
            std::memcpy(&x, inputs + at, bytes);
            if (factors != nullptr) {
                std::memcpy(&factor, factors + at, bytes);
            }
            x = FORM(x) * factor;
            std::memcpy(results + at, &x, bytes);
        };
        for (int64_t at = 0; at + LANES <= width; at += LANES) {
            apply(at, sizeof(Lanes));
        }
        if (const int64_t rest = width % LANES; rest > 0) {
            apply(width - rest, rest * sizeof(float));
        }
    }
}

template <Lanes FORM(Lanes)> ggml_custom_op_t kernel_of(const ggml_tensor * node) {
    const auto has_rows = [](const ggml_tensor * it) {
        return it == nullptr || (it->type == GGML_TYPE_F32 && ggml_is_contiguous_1(it) && kernel::is_on_host(it));
    };
    if (ggml_is_empty(node) || !has_rows(node) || !has_rows(node->src[0]) || !has_rows(node->src[1])) {
        return nullptr;
    }
    return node->op == GGML_OP_GLU && ggml_get_op_params_i32(node, 1) != 0 ? compute<FORM, true> : compute<FORM, false>;
}

} // namespace

ggml_custom_op_t tl_gelu_kernel(const ggml_tensor * node, bool is_plain) {
    const int32_t kind = ggml_get_op_params_i32(node, 0);
    const auto is = [&](int32_t alone, int32_t gated) {
        return (node->op == GGML_OP_UNARY && kind == alone) || (node->op == GGML_OP_GLU && kind == gated);
    };
    if (is(GGML_UNARY_OP_GELU, GGML_GLU_OP_GEGLU)) {
        return is_plain ? kernel_of<plain_tanh_form>(node) : kernel_of<tanh_form>(node);
    }
    return is(GGML_UNARY_OP_GELU_ERF, GGML_GLU_OP_GEGLU_ERF) && !is_plain ? kernel_of<erf_form>(node) : nullptr;
}
