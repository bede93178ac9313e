//! The CPU kernels against plain loops, node by node, at awkward sizes and strides, in every variant that this CPU can run.

use std::process::Command;
use std::ptr;

use super::{backend, cpu_variant, cpu_variants, has_fast_bf16, shim, sys};

type Tensor = *mut sys::ggml_tensor;

const FLOATS: [sys::ggml_type; 3] = [sys::GGML_TYPE_F32, sys::GGML_TYPE_F16, sys::GGML_TYPE_BF16];
const CODED: [sys::ggml_type; 13] = [
    sys::GGML_TYPE_Q4_0,
    sys::GGML_TYPE_Q4_1,
    sys::GGML_TYPE_Q5_0,
    sys::GGML_TYPE_Q5_1,
    sys::GGML_TYPE_Q8_0,
    sys::GGML_TYPE_Q2_K,
    sys::GGML_TYPE_Q3_K,
    sys::GGML_TYPE_Q4_K,
    sys::GGML_TYPE_Q5_K,
    sys::GGML_TYPE_Q6_K,
    sys::GGML_TYPE_IQ4_NL,
    sys::GGML_TYPE_IQ4_XS,
    sys::GGML_TYPE_MXFP4,
];
/// One of the types that only ggml can unpack.
const RARE: sys::ggml_type = sys::GGML_TYPE_TQ2_0;
/// The weights that an exact product sums before it adds them to the result.
const SPAN: usize = 256;

/// The size of a product's tokens. A 127th of it is beyond the range of f16.
const LARGE: f32 = 1e8;

/// Tensors in the CPU's memory. They and their pointers last as long as it does.
struct Tensors {
    context: *mut sys::ggml_context,
    buffer: sys::ggml_backend_buffer_t,
    seed: u32,
}

impl Tensors {
    fn new() -> Self {
        backend::enter();
        // SAFETY: the context has its own memory, and the buffer only says that this is the host's.
        unsafe {
            let params = sys::ggml_init_params { mem_size: 16 << 20, mem_buffer: ptr::null_mut(), no_alloc: false };
            let buffer = sys::ggml_backend_buft_alloc_buffer(sys::ggml_backend_cpu_buffer_type(), 64);
            Self { context: sys::ggml_init(params), buffer, seed: 1 }
        }
    }

    /// From -1 to 1.
    fn random(&mut self, count: usize) -> Vec<f32> {
        let mut next = || {
            self.seed = self.seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (self.seed >> 8) as f32 / (1 << 23) as f32 - 1.0
        };
        (0..count).map(|_| next()).collect()
    }

    /// A tensor of these values, and what they are once it has stored them.
    fn store(&self, kind: sys::ggml_type, shape: [usize; 3], values: &[f32]) -> (Tensor, Vec<f32>) {
        assert_eq!(values.len(), shape.iter().product::<usize>());
        let ([width, rows, matrices], mut stored) = (shape.map(|it| it as i64), values.to_vec());
        // SAFETY: the tensor has as many values as both slices.
        unsafe {
            let tensor = sys::ggml_new_tensor_3d(self.context, kind, width, rows, matrices);
            (*tensor).buffer = self.buffer;
            sys::ggml_quantize_chunk(kind, values.as_ptr(), (*tensor).data, 0, rows * matrices, width, ptr::null());
            if let Some(to_float) = (*sys::ggml_get_type_traits(kind)).to_float {
                to_float((*tensor).data, stored.as_mut_ptr(), stored.len() as i64);
            }
            (tensor, stored)
        }
    }

    /// The same in f32, with a gap of three NaNs behind each row.
    fn spread(&self, [width, rows, matrices]: [usize; 3], values: &[f32]) -> Tensor {
        let padded = Vec::from_iter(values.chunks(width).flat_map(|row| [row, &[f32::NAN; 3]].concat()));
        let (tensor, _) = self.store(sys::GGML_TYPE_F32, [width + 3, rows, matrices], &padded);
        // SAFETY: it is live, and its rows only get shorter.
        unsafe { (*tensor).ne[0] = width as i64 };
        tensor
    }

    /// Returns None if no kernel of ours takes the node.
    fn compute(&self, node: Tensor, is_exact: bool, threads: i32) -> Option<Vec<f32>> {
        // SAFETY: the node is a contiguous f32 result of this context.
        unsafe {
            (*node).buffer = self.buffer;
            let graph = sys::ggml_new_graph(self.context);
            sys::ggml_build_forward_expand(graph, node);
            shim::tl_choose_kernel(node, is_exact);
            ((*node).op == sys::GGML_OP_CUSTOM).then(|| {
                assert_eq!(sys::ggml_graph_compute_with_ctx(self.context, graph, threads), sys::GGML_STATUS_SUCCESS);
                std::slice::from_raw_parts((*node).data.cast(), sys::ggml_nelements(node) as usize).to_vec()
            })
        }
    }
}

impl Drop for Tensors {
    fn drop(&mut self) {
        // SAFETY: both are ours.
        unsafe {
            sys::ggml_free(self.context);
            sys::ggml_backend_buffer_free(self.buffer);
        }
    }
}

fn dot(weights: &[f32], token: &[f32]) -> f32 {
    let span =
        |(weights, token): (&[f32], &[f32])| weights.iter().zip(token).fold(0.0, |sum, (a, b)| a.mul_add(*b, sum));
    weights.chunks(SPAN).zip(token.chunks(SPAN)).map(span).sum()
}

fn round_to_8_bits(run: &mut [f32]) {
    let scale = run.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
    let inverse = f64::from(1.0 / scale);
    run.iter_mut().for_each(|value| *value = (f64::from(*value) * inverse).round_ties_even() as f32 * scale);
}

/// How a product's matrices are chosen.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Matrices {
    One,
    /// Two, of which each serves two of four heads.
    ByHead,
    /// Three experts, of which a token takes two, with one input or with one for each.
    Experts {
        inputs: usize,
    },
}

/// What our kernel and a plain loop make of one product.
fn multiply(kind: sys::ggml_type, is_exact: bool, case: (usize, usize, Matrices)) -> Option<[Vec<f32>; 2]> {
    let ((height, count, matrices), mut tensors) = (case, Tensors::new());
    // SAFETY: it is one of ggml's types.
    let width = 301usize.next_multiple_of(unsafe { sys::ggml_blck_size(kind) } as usize);
    let (all, shape) = match matrices {
        Matrices::One => (1, [width, count, 1]),
        Matrices::ByHead => (2, [width, count, 4]),
        Matrices::Experts { inputs } => (3, [width, inputs, count]),
    };
    let (values, mut tokens) = (tensors.random(width * height * all), tensors.random(shape.iter().product()));
    tokens.iter_mut().for_each(|value| *value *= LARGE);
    let ((matrix, mut weights), input) =
        (tensors.store(kind, [width, height, all], &values), tensors.spread(shape, &tokens));
    if !is_exact && !FLOATS.contains(&kind) {
        tokens.chunks_mut(32).for_each(round_to_8_bits);
    } else if !is_exact && count > 1 && has_fast_bf16(&cpu_variant()) {
        tokens.iter_mut().chain(&mut weights).for_each(|value| *value = half::bf16::from_f32(*value).to_f32());
    }
    // For each row of the result, its matrix and its input.
    let pairs: Vec<(usize, usize)> = match matrices {
        Matrices::One => (0..count).map(|token| (0, token)).collect(),
        Matrices::ByHead => (0..4 * count).map(|row| (row / (2 * count), row)).collect(),
        Matrices::Experts { inputs } => (0..2 * count).map(|row| (row * row / 2 % 3, row * inputs / 2)).collect(),
    };
    // SAFETY: the shapes agree, and the bits of each expert's number are copied as they are.
    let node = unsafe {
        if let Matrices::Experts { .. } = matrices {
            let numbers = Vec::from_iter(pairs.iter().map(|&(expert, _)| f32::from_bits(expert as u32)));
            let experts = tensors.spread([2, count, 1], &numbers);
            (*experts).type_ = sys::GGML_TYPE_I32;
            sys::ggml_mul_mat_id(tensors.context, matrix, input, experts)
        } else {
            sys::ggml_mul_mat(tensors.context, matrix, input)
        }
    };
    let products = |&(matrix, token): &(usize, usize)| {
        let token = &tokens[token * width..][..width];
        weights.chunks(width).skip(matrix * height).take(height).map(move |row| dot(row, token))
    };
    Some([tensors.compute(node, is_exact, 1 + count as i32 % 2)?, pairs.iter().flat_map(products).collect()])
}

const CASES: [(usize, usize, Matrices); 8] = [
    (67, 1, Matrices::One),
    (67, 2, Matrices::One),
    (131, 23, Matrices::One),
    (3, 290, Matrices::One),
    (33, 5, Matrices::ByHead),
    (70, 1, Matrices::Experts { inputs: 1 }),
    (70, 9, Matrices::Experts { inputs: 1 }),
    (20, 14, Matrices::Experts { inputs: 2 }),
];

/// A sum is about 7 times the tokens' size.
fn are_near([found, expected]: [Vec<f32>; 2]) -> bool {
    found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-4 * LARGE)
}

#[test]
fn an_exact_product_has_the_bits_of_a_plain_loop_over_the_dequantised_weights() {
    for (kind, case) in FLOATS.into_iter().chain(CODED).chain([RARE]).flat_map(|kind| CASES.map(|case| (kind, case))) {
        let is_right = match multiply(kind, true, case) {
            // This variant has only the plain product, which sums in ggml's order.
            found if cpu_variant() == "x86-64" => found.map_or(FLOATS.contains(&kind), are_near),
            found => found.is_some_and(|[found, expected]| found == expected),
        };
        assert!(is_right, "type {kind}, {case:?}");
    }
}

#[test]
fn a_fast_product_is_a_plain_loop_over_tokens_in_8_bits() {
    let is_ours = !["x86-64", "armv8"].contains(&&*cpu_variant());
    for (kind, case) in CODED.into_iter().flat_map(|kind| CASES.map(|case| (kind, case))) {
        let found = multiply(kind, false, case);
        assert_eq!(found.is_some(), is_ours && case.1 > 1);
        assert!(found.is_none_or(are_near), "type {kind}, {case:?}");
    }
}

#[test]
fn a_fast_product_of_floats_is_a_plain_loop_in_bf16_where_that_is_faster() {
    for (kind, case) in FLOATS.into_iter().flat_map(|kind| CASES.map(|case| (kind, case))) {
        assert!(multiply(kind, false, case).map_or(cpu_variant() == "x86-64", are_near), "type {kind}, {case:?}");
    }
}

#[test]
fn attention_is_a_plain_loop_with_the_same_bits_for_a_token_alone() {
    let (tokens, cells, key_size, value_size) = (71, 301, 40, 24);
    // The mask has a window, a token that sees nothing, a bias, and a cell whose values have overflowed.
    let bias = |token: usize, cell: usize| match cell {
        _ if token == 7 || cell > 220 + token || cell + 40 < 2 * token || cell == 150 => f32::NEG_INFINITY,
        200 => 1.5,
        _ => 0.0,
    };
    let biases = Vec::from_iter((0..tokens * cells).map(|at| bias(at / cells, at % cells)));
    for (kind, heads) in [(sys::GGML_TYPE_F32, 2), (sys::GGML_TYPE_F32, 14), (sys::GGML_TYPE_F16, 4)] {
        let mut tensors = Tensors::new();
        let [queries, keys, mut values] = [key_size * tokens * heads, key_size * cells * 2, value_size * cells * 2]
            .map(|count| tensors.random(count));
        values[150 * value_size] = f32::INFINITY;
        let (k, keys) = tensors.store(kind, [key_size, cells, 2], &keys);
        let (v, values) = tensors.store(kind, [value_size, cells, 2], &values);
        let query = |token: usize, head: usize| &queries[(head * tokens + token) * key_size..][..key_size];
        let attend = |first: usize, count: usize| {
            let own = Vec::from_iter((0..heads * count).map(|row| query(first + row % count, row / count))).concat();
            let q = tensors.spread([key_size, count, heads], &own);
            let (mask, _) =
                tensors.store(sys::GGML_TYPE_F16, [cells, count, 1], &biases[first * cells..][..count * cells]);
            // SAFETY: the shapes agree.
            tensors.compute(
                unsafe { sys::ggml_flash_attn_ext(tensors.context, q, k, v, mask, 2.0, 0.0, 0.0) },
                true,
                if count > 1 { 4 } else { 1 },
            )
        };
        let Some(found) = attend(0, tokens) else { return assert_eq!(cpu_variant(), "x86-64") };

        for (row, found) in found.chunks(value_size).enumerate() {
            let (token, head) = (row / heads, row % heads);
            let (mut sums, mut total) = (vec![0.0; value_size], 0.0);
            for cell in (0..cells).filter(|&cell| bias(token, cell).is_finite()) {
                let at = 2 * head / heads * cells + cell;
                let weight =
                    f64::from(2.0 * dot(&keys[at * key_size..][..key_size], query(token, head)) + bias(token, cell))
                        .exp();
                sums.iter_mut()
                    .zip(&values[at * value_size..])
                    .for_each(|(sum, &value)| *sum += weight * f64::from(value));
                total += weight;
            }
            let is_near = |(&found, sum): (&f32, f64)| (f64::from(found) - sum / f64::max(total, 1e-30)).abs() < 1e-5;
            assert!(found.iter().zip(sums).all(is_near), "type {kind}, token {token}, head {head} of {heads}");
        }
        let alone = Vec::from_iter((0..tokens).flat_map(|token| attend(token, 1).unwrap()));
        assert!(found == alone, "type {kind}, {heads} heads");
    }
}

#[test]
fn the_other_variants_pass_these_tests() {
    for variant in cpu_variants().into_iter().filter(|variant| *variant != cpu_variant()) {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = command.args(["kernel_tests::", "--skip", "other_variants"]).env("TAPLINE_CPU", &variant).output();
        let text = String::from_utf8(output.unwrap().stdout).unwrap();
        assert!(text.contains("test result: ok. 4 passed"), "{variant}: {text}");
    }
}
