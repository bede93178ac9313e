//! The mean of a grid of patches over the prompts.

use serde_json::{Value as Json, json};

use crate::output::{Error, Reader};

/// Only prompts with as many frames as the first can be averaged with it. Its tokens label the frames.
pub fn mean(reader: Reader) -> Result<Json, Error> {
    let (mut sums, mut tokens, mut count, mut others) = (Vec::new(), Vec::new(), 0u64, 0u64);
    let (mut base, mut source) = (0.0, None);
    for read in reader {
        let (outcome, frames) = read?;
        let Some(unpatched) = outcome.patch else { continue };
        let values = frames.iter().flat_map(|frame| frame.values.iter().map(|&value| f64::from(value)));
        if count == 0 {
            sums = vec![0.0; values.clone().count()];
            let piece = |position: Option<usize>| Some((position?, outcome.prompt_tokens.get(position?)?.clone()));
            tokens = frames.iter().map(|frame| piece(frame.origin.position)).collect();
        } else if frames.len() != tokens.len() {
            others += 1;
            continue;
        }
        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
        (count, base) = (count + 1, base + f64::from(unpatched.base));
        source = unpatched.source.map(|own| source.unwrap_or(0.0) + f64::from(own));
    }
    let mean = |sum: f64| (sum / count.max(1) as f64) as f32;
    Ok(json!({
        "means": Vec::from_iter(sums.into_iter().map(mean)), "tokens": tokens, "prompts": count, "others": others,
        "base": mean(base), "source": source.map(mean),
    }))
}
