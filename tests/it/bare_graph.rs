//! A `Capture` on a ggml graph with no model.
#![allow(unsafe_code)]

use ndarray::array;
use tapline::engine::TokenSelector::{Last, ThirdLast};
use tapline::engine::{Capture, CaptureError};
use tapline::llama::{Error, observe, sys};

/// Computes `input + input` for three tokens of width 2, under the name `doubled`, and views of it.
fn compute(capture: &mut Capture, input: [f32; 6]) -> Result<(), Error> {
    // SAFETY: each object is made before its use and freed after its last, and the input is as
    // large as its tensor.
    let status = observe(capture, |callback, user_data| unsafe {
        let context = sys::ggml_init(sys::ggml_init_params {
            mem_size: 1 << 20,
            mem_buffer: std::ptr::null_mut(),
            no_alloc: true,
        });
        let tokens = sys::ggml_new_tensor_2d(context, sys::GGML_TYPE_F32, 2, 3);
        sys::ggml_set_input(tokens);
        let doubled = sys::ggml_add(context, tokens, tokens);
        let nodes = [
            (c"doubled", doubled),
            (c"column", sys::ggml_view_2d(context, doubled, 1, 3, 8, 4)),
            (c"transposed", sys::ggml_transpose(context, doubled)),
            (c"cube", sys::ggml_reshape_3d(context, doubled, 1, 2, 3)),
            (c"half", sys::ggml_cast(context, doubled, sys::GGML_TYPE_F16)),
        ];
        let graph = sys::ggml_new_graph(context);
        for (name, node) in nodes {
            sys::ggml_build_forward_expand(graph, sys::ggml_set_name(node, name.as_ptr()));
        }
        let mut backend = sys::ggml_backend_cpu_init();
        let scheduler = sys::ggml_backend_sched_new(&mut backend, std::ptr::null_mut(), 1, 64, false, false);
        sys::ggml_backend_sched_set_eval_callback(scheduler, callback, user_data);
        assert!(sys::ggml_backend_sched_alloc_graph(scheduler, graph));
        sys::ggml_backend_tensor_set(tokens, input.as_ptr().cast(), 0, size_of_val(&input));
        let status = sys::ggml_backend_sched_graph_compute(scheduler, graph);
        sys::ggml_backend_sched_free(scheduler);
        sys::ggml_backend_free(backend);
        sys::ggml_free(context);
        status
    })?;
    assert_eq!(status, sys::GGML_STATUS_SUCCESS);
    Ok(())
}

const INPUT: [f32; 6] = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];

fn begun(tensor: &str) -> Capture {
    let mut capture = Capture::new([(tensor, Last), (tensor, ThirdLast)]).unwrap();
    capture.begin_frame();
    capture
}

#[test]
fn rows_of_a_bare_graph_are_captured_through_any_stride() {
    for (tensor, expected) in [("doubled", array![[[10.0, 12.0], [2.0, 4.0]]]), ("column", array![[[12.0], [4.0]]])] {
        let mut capture = begun(tensor);
        compute(&mut capture, INPUT).unwrap();
        capture.commit_frame().unwrap();
        assert_eq!(capture.take(), expected);
    }
}

#[test]
fn type_shape_strides_and_values_are_checked() {
    for (tensor, message) in [("half", "holds f16"), ("cube", "more than two axes"), ("transposed", "strides")] {
        crate::support::assert_mentions(
            &compute(&mut begun(tensor), INPUT).unwrap_err().to_string(),
            &[tensor, message],
        );
    }
    let mut capture = begun("doubled");
    compute(&mut capture, [f32::MAX; 6]).unwrap();
    assert_eq!(
        capture.commit_frame(),
        Err(CaptureError::NotFinite { request: ("doubled".into(), Last), value: f32::INFINITY })
    );

    let mut capture = begun("absent");
    compute(&mut capture, INPUT).unwrap();
    assert_eq!((capture.missing().len(), capture.frames()), (2, 0));
}
