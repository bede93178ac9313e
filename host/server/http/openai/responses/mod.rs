//! `/v1/responses`, without stored state. A request is translated into a chat's, and its one choice into items.

mod input;
mod output;

use self::output::Output;
use super::query::{Kind, Query, Update};
use crate::server::ApiError;
use crate::server::http::reply::Reply;
use crate::server::http::request::Fields;
use crate::server::job::JobHandle;

pub fn respond(mut fields: Fields, handle: &JobHandle, reply: &mut Reply) -> Result<(), ApiError> {
    let repeated = input::repeated(&fields);
    input::translate(&mut fields)?;
    let (query, job) = Query::read(Kind::Chat, fields, handle, &reply.host).map_err(input::in_its_own_words)?;
    let mut output = Output::new(&query, &handle.id, repeated);
    let usage = query.run(job, handle, reply, |reply, update| match update {
        Update::Started => output.start(reply),
        Update::Delta(_, delta) => output.add(reply, delta),
    })?;
    output.finish(reply, usage)
}
