//! A small recording for trying a plugin when there is no run at hand.

use crate::engine::{Answer, Frame, FramePhase, Origin, Outcome, Usage};
use crate::plugin::{CaptureView, ModelView, Scene};
use crate::prompt::Record;

const WIDTH: usize = 16;
const LAYERS: [usize; 2] = [1, 3];
/// Prompts and answers, cut into tokens at each `|`.
const TEXTS: [(&str, &str); 2] = [
    ("It| rained|.| We| stayed| in|.", " The| next| day| was| dry|."),
    ("Is| the| sea| salty|?", " Yes|,| yes|,| yes|,| yes|."),
];

/// Returns what plugins are told of the recording, and its prompts.
pub fn recording() -> (Scene, impl Iterator<Item = (Outcome, Vec<Frame>)>) {
    let model = ModelView { architecture: "made-up".into(), layers: 4, width: WIDTH as u32, vocab: 1000, context: 64 };
    let capture =
        CaptureView { name: "resid".into(), width: WIDTH as u32, layers: LAYERS.map(|it| Some(it as u32)).into() };
    let prompts = (0..).zip(TEXTS).scan(0, |start, (number, (prompt, answer))| {
        let (mut outcome, frames) = recorded(number, prompt, answer);
        outcome.frames.insert("resid".into(), (*start, frames.len() as u64));
        *start += frames.len() as u64;
        Some((outcome, frames))
    });
    (Scene { model, captures: vec![capture], has_generated: vec![true] }, prompts)
}

fn recorded(number: u64, prompt: &str, answer: &str) -> (Outcome, Vec<Frame>) {
    let [prompt, answer] = [prompt, answer].map(|text| Vec::from_iter(text.split('|').map(String::from)));
    let id = |text: &String| text.bytes().fold(0, |id, byte| (id * 31 + i32::from(byte)) % 1000);
    let frame = |(position, text): (usize, &String)| {
        let phase = if position < prompt.len() { FramePhase::Prompt } else { FramePhase::Generated };
        // A value depends mostly on the token and a little on its position, as in a real model.
        let value =
            |index: usize| ((id(text) as usize * (index + 1)) as f32).sin() + 0.05 * ((position * index) as f32).cos();
        Frame {
            capture: 0,
            origin: Origin::token(number, position, id(text), text, phase),
            values: (0..LAYERS.len() * WIDTH).map(value).collect(),
        }
    };
    let frames = prompt.iter().chain(&answer).enumerate().map(frame).collect();
    let outcome = Outcome {
        prompt: number,
        columns: Record::from_text(number, prompt.concat()).columns,
        usage: Usage { prompt: prompt.len() as u64, generated: answer.len() as u64, thinking: 0 },
        prompt_token_ids: prompt.iter().map(id).collect(),
        prompt_tokens: prompt,
        answer: Some(Answer {
            text: answer.concat(),
            token_ids: answer.iter().map(id).collect(),
            tokens: answer,
            ..Answer::default()
        }),
        ..Outcome::default()
    };
    (outcome, frames)
}
