//! `steer.NAME.call`: the decoding thread sends rows to Python, and waits for their replacement.

use std::sync::Arc;

use super::buffer::Buffer;
use super::job::Link;
use crate::engine::{Dtype, Label, RowFunction, SteeredToken};
use crate::llama::TapError;
use crate::pipeline::Pipeline;
use crate::runner::Cores;

#[derive(Debug)]
struct PythonFunction {
    name: String,
    link: Link,
}

/// Lets the pipeline call the functions that Python knows by these names.
pub fn attach(pipeline: &mut Pipeline, names: Vec<String>, link: &Link) {
    for name in names {
        pipeline.functions.insert(name.clone(), Arc::new(PythonFunction { name, link: link.clone() }));
    }
}

impl RowFunction for PythonFunction {
    fn call(&self, site: &Label, tokens: &[SteeredToken], rows: &mut [f32]) -> Result<(), TapError> {
        let given = Buffer::new(rows.to_vec(), Dtype::F32, vec![tokens.len(), rows.len() / tokens.len()]);
        let fields =
            |it: &SteeredToken| [it.prompt as i64, it.position as i64, it.token.into(), it.is_generated.into()];
        let tokens = Vec::from_iter(tokens.iter().flat_map(fields).flat_map(i64::to_ne_bytes));
        let message = (self.name.clone(), site.point.map(|point| point.to_string()), site.layer, tokens, given);
        let answer = Cores::lend_during(|| self.link.ask("call", message));
        let answer = answer.filter(|bytes| bytes.len() == size_of_val(rows)).ok_or("the function gave no rows")?;
        bytemuck::cast_slice_mut(rows).copy_from_slice(&answer);
        Ok(())
    }
}
