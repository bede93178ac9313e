//! `Model`, `Session` and `Capture`.

use std::sync::{Arc, Mutex};

use ndarray::{Array3, Axis, s};
use tapline::engine::TokenSelector::{FromEnd, Generated, Last, SecondLast, ThirdLast};
use tapline::engine::{Capture, CaptureError};
use tapline::llama::{
    self, Error, Flow, Model, ModelOptions, Node, Session, SessionOptions, Special, Tap, TapError, Tensor,
};
use tapline::models::Weights;

use crate::support::*;

fn tiny_model() -> Model {
    Model::load(Work::with_tiny_model().path("tiny.gguf"), &Default::default()).unwrap()
}

fn session(model: &Model) -> Session {
    Session::new(
        model,
        &SessionOptions { context: Some(128), ubatch: Some(8), sequences: Some(2), ..Default::default() },
    )
    .unwrap()
}

/// Wants one tensor, and answers as told.
struct Probe<F>(&'static str, F);

impl<F: FnMut() -> Result<Flow, TapError>> Tap for Probe<F> {
    fn wants(&mut self, node: Node<'_>) -> bool {
        node.name() == self.0
    }

    fn read(&mut self, _: &Tensor<'_>) -> Result<Flow, TapError> {
        self.1()
    }
}

#[test]
fn a_model_describes_itself_and_its_tokens() {
    let model = load(SMOL, Weights::F16);
    assert_eq!((model.layers(), model.width(), model.vocab_size(), model.trained_context()), (30, 576, 49152, 8192));
    assert_eq!((model.architecture(), model.gpu_layers() > 0), ("llama".into(), !model.gpus().is_empty()));
    let tokens = model.tokenize("é🦙<|im_end|>", Special::ALL).unwrap();
    assert_eq!(
        tokens.iter().flat_map(|&token| model.piece(token).unwrap().to_vec()).collect::<Vec<_>>(),
        "é🦙<|im_end|>".as_bytes()
    );
    assert_eq!([tokens[0], tokens[tokens.len() - 1]].map(|token| model.is_end_of_generation(token)), [false, true]);
    assert!([-1, 49152].iter().all(|&token| matches!(model.piece(token), Err(Error::BadToken { .. }))));
    let guarded = Model::load(model.path(), &ModelOptions { architecture: Some("gpt2".into()), ..Default::default() });
    assert_eq!(guarded.unwrap_err().to_string(), "the model's architecture is `llama`, not `gpt2`");
}

#[test]
fn logits_are_the_same_armed_and_unarmed_beside_a_session_on_another_thread() {
    let model = load(SMOL, Weights::F16);
    let prompt = model.tokenize("The capital of France is Paris, and the capital of Italy is", Special::ALL).unwrap();
    let options = SessionOptions { context: Some(64), threads: Some(1), ..Default::default() };
    let continue_with = |capture: Option<&mut Capture>| {
        let mut session = Session::new(&model, &options).unwrap();
        let Some(capture) = capture else {
            session.decode(0, &prompt).unwrap();
            let first = session.logits().unwrap().to_vec();
            session.decode_token(0, session.greedy().unwrap()).unwrap();
            return [first, session.logits().unwrap().to_vec()];
        };
        let mut armed = session.arm(capture);
        armed.begin_frame();
        armed.decode(0, &prompt).unwrap();
        let (first, next) = (armed.session().logits().unwrap().to_vec(), armed.session().greedy().unwrap());
        assert_eq!(model.token_text(next), " Rome");
        armed.decode_token(0, next).unwrap();
        armed.commit_frame().unwrap();
        [first, armed.session().logits().unwrap().to_vec()]
    };
    let alone = continue_with(None);
    let mut capture =
        Capture::new((0..30).flat_map(|layer| [Last, Generated].map(|token| (format!("l_out-{layer}"), token))))
            .unwrap();
    let (armed, neighbour) = std::thread::scope(|scope| {
        let neighbour = scope.spawn(|| continue_with(None));
        (continue_with(Some(&mut capture)), neighbour.join().unwrap())
    });
    assert!(armed == alone && neighbour == alone);
    assert_eq!(capture.take().dim(), (1, 60, 576));
}

#[test]
fn a_frame_counts_tokens_over_all_its_decodes_and_equals_the_pipelines_rows() {
    let (work, tokens) = (Work::with_tiny_model(), ids(3, 21));
    let yaml = "model: {source: tiny.gguf}\ncapture: {x: {layers: all, tokens: prompt}}";
    let all = work.run(yaml, &[&id_prompts(std::slice::from_ref(&tokens))]).array("x");
    let requests = [
        ("l_out-2", ThirdLast),
        ("l_out-0", Last),
        ("l_out-2", FromEnd(12)),
        ("l_out-1", Generated),
        ("l_out-2", SecondLast),
    ];
    let rows = [(17, 2), (19, 0), (8, 2), (20, 1), (18, 2)].map(|(token, layer)| all.slice(s![token, layer, ..]));
    let expected = ndarray::stack(Axis(0), &rows).unwrap().insert_axis(Axis(0));

    let (mut session, mut capture) = (session(&tiny_model()), Capture::new(requests).unwrap());
    let mut armed = session.arm(&mut capture);
    for (sequence, cut) in [(0, 1), (1, 19), (0, 9)] {
        armed.session().reset(sequence).unwrap();
        armed.begin_frame();
        armed.decode(sequence, &tokens[..cut]).unwrap();
        armed.decode(sequence, &tokens[cut..20]).unwrap();
        assert!(!armed.is_complete());
        assert_eq!(armed.commit_frame(), Err(CaptureError::Missing(vec![("l_out-1".into(), Generated)])));
        armed.decode_token(sequence, tokens[20]).unwrap();
        assert!(armed.is_complete());
        armed.commit_frame().unwrap();
        assert_eq!(armed.session().position(sequence).unwrap(), 21);
    }
    assert_eq!(armed.commit_frame(), Err(CaptureError::NoFrame));

    let path = work.path("saved.npy");
    capture.save(&path).unwrap();
    let frames = capture.take();
    assert_equal(frames.view(), expected.broadcast((3, 5, 32)).unwrap());
    assert_mentions(&capture.save(&path).unwrap_err().to_string(), &["already exists"]);
    assert_eq!((ndarray_npy::read_npy::<_, Array3<f32>>(&path).unwrap(), capture.frames()), (frames, 0));
}

#[test]
fn a_capture_refuses_what_it_cannot_deliver() {
    assert_eq!(Capture::new([("", Last); 0]).err(), Some(CaptureError::NoRequests));
    assert_eq!(Capture::new([("a", FromEnd(0))]).err(), Some(CaptureError::FromEndZero));
    assert_eq!(
        Capture::new([("a", SecondLast), ("a", FromEnd(2))]).err(),
        Some(CaptureError::Duplicate(("a".into(), FromEnd(2))))
    );

    let mut session = session(&tiny_model());
    let mut attempt = |requests: &[(&str, _)]| {
        let mut capture = Capture::new(requests.iter().copied()).unwrap();
        let mut armed = session.arm(&mut capture);
        armed.session().reset_all();
        armed.begin_frame();
        let decoded = armed.decode(0, &[1, 2]).err().map(|error| error.to_string());
        format!("{decoded:?} {}", armed.commit_frame().unwrap_err())
    };
    assert_mentions(&attempt(&[("l_out-3", Last)]), &["no tensor `l_out-3`"]);
    assert_mentions(
        &attempt(&[("l_out-0", Last), ("ffn_up-1", Last)]),
        &["has width 48, but the capture's is 32", "begin it again"],
    );
    assert_mentions(
        &attempt(&[("l_out-0", Last), ("l_out-0", ThirdLast)]),
        &["None the frame lacks [(\"l_out-0\", ThirdLast)]"],
    );
}

#[test]
fn what_llama_cpp_would_abort_on_is_an_error() {
    let model = tiny_model();
    let bad = [
        SessionOptions { sequences: Some(257), ..Default::default() },
        SessionOptions { context: Some(2049), ..Default::default() },
        SessionOptions { ubatch: Some(0), ..Default::default() },
        SessionOptions { threads: Some(513), ..Default::default() },
    ];
    assert!(bad.iter().all(|options| matches!(Session::new(&model, options), Err(Error::Setting { .. }))));
    let options = SessionOptions {
        context: Some(200),
        cache: Some(256),
        ubatch: Some(1),
        sequences: Some(256),
        ..Default::default()
    };
    let mut session = Session::new(&model, &options).unwrap();
    assert_eq!((session.context(), session.cache(), session.ubatch(), session.sequences()), (200, 256, 1, 256));

    assert!(matches!(session.greedy(), Err(Error::NoLogits(_))));
    assert!(matches!(session.decode(0, &[]), Err(Error::Decode(_))));
    assert!(matches!(session.decode(0, &[1, 259]), Err(Error::BadToken { .. })));
    assert!(matches!(session.decode(256, &[1]), Err(Error::BadSequence { .. })));
    assert!(matches!(session.reset(256), Err(Error::BadSequence { .. })));
    assert!(matches!(session.decode(0, &ids(0, 201)), Err(Error::ContextFull { tokens: 201, context: 200 })));
    session.decode(0, &ids(0, 200)).unwrap();
    session.decode(255, &ids(1, 50)).unwrap();
    assert!(matches!(session.decode(255, &ids(2, 50)), Err(Error::CacheFull(256))));
    assert_eq!(session.position(255).unwrap(), 50);
    session.decode(255, &ids(2, 6)).unwrap();
}

#[test]
fn a_tap_that_panics_fails_or_is_forgotten_leaves_the_session_sound() {
    let (mut session, tokens) = (session(&tiny_model()), ids(0, 20));
    session.decode(1, &tokens).unwrap();
    let expected = session.logits().unwrap().to_vec();
    session.reset_all();

    let mut passes = 0..;
    let mut panics_late =
        Probe("l_out-1", || if passes.next() == Some(1) { panic!("on purpose") } else { Ok(Flow::Continue) });
    assert_eq!(
        session.arm(&mut panics_late).decode(0, &tokens).unwrap_err().to_string(),
        "the tap panicked: on purpose"
    );
    assert_eq!(
        session.arm(&mut Probe("l_out-1", || Err("no".into()))).decode(0, &tokens).unwrap_err().to_string(),
        "no"
    );
    assert_eq!(session.position(0).unwrap(), 0);

    let mut freed = Box::new(Probe("l_out-1", || panic!("called after its guard was forgotten")));
    #[allow(clippy::forget_non_drop)] // It must stay sound if the guard ever gains a `Drop`.
    std::mem::forget(session.arm(&mut *freed));
    drop(freed);
    session.decode(1, &tokens).unwrap();
    assert_eq!(session.logits().unwrap(), expected);
}

#[test]
fn a_sequence_that_exited_early_gives_no_logits_until_it_is_reset() {
    let mut session = session(&tiny_model());
    session.arm(&mut Probe("l_out-0", || Ok(Flow::Exit))).decode(0, &[1, 2]).unwrap();
    session.decode_token(0, 3).unwrap();
    assert!(matches!(session.greedy(), Err(llama::Error::NoLogits(_))));
    session.reset(0).unwrap();
    session.decode(0, &[1, 2]).unwrap();
    session.greedy().unwrap();
}

#[test]
fn llama_cpp_logs_to_tracing() {
    #[derive(Clone, Default)]
    struct Log(Arc<Mutex<Vec<u8>>>);
    impl std::io::Write for Log {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let log = Log::default();
    let writer = log.clone();
    tracing::subscriber::with_default(
        tracing_subscriber::fmt().with_writer(move || writer.clone()).finish(),
        tiny_model,
    );
    assert_mentions(&String::from_utf8_lossy(&log.0.lock().unwrap()), &["llama_cpp", "tiny.gguf"]);
}
