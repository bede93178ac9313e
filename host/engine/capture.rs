//! Capturing by hand, for programs that drive a session themselves.

use std::collections::VecDeque;

use ndarray::Array3;

use super::matcher::{NodeMatcher, PassRows};
use super::{Site, SiteError};
use crate::llama::{Address, Flow, Graph, Layout, Node, Pass, Phase, Tap, TapError, Tensor};

/// Which token of a frame a request wants.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TokenSelector {
    /// The last prompt token.
    Last,
    /// The one before it.
    SecondLast,
    /// The one before that.
    ThirdLast,
    /// The k-th prompt token from the end; 1 is the last.
    FromEnd(usize),
    /// The token last fed with `decode_token`.
    Generated,
}

impl TokenSelector {
    /// The phase, and the count from its end.
    fn place(self) -> (Phase, usize) {
        match self {
            Self::Last => (Phase::Prompt, 1),
            Self::SecondLast => (Phase::Prompt, 2),
            Self::ThirdLast => (Phase::Prompt, 3),
            Self::FromEnd(count) => (Phase::Prompt, count),
            Self::Generated => (Phase::Generated, 1),
        }
    }
}

/// A tensor's exact name, and a token.
pub type Request = (String, TokenSelector);

/// What a [`Capture`] refuses or finds wrong.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message says what its variant and fields are.
pub enum CaptureError {
    #[error("a capture needs at least one request")]
    NoRequests,
    #[error("the request {0:?} is made twice")]
    Duplicate(Request),
    #[error("tokens are counted from the end starting at 1, so `FromEnd(0)` is none")]
    FromEndZero,
    #[error(transparent)]
    Site(#[from] SiteError),
    #[error("no frame has been begun")]
    NoFrame,
    #[error("a decode of this frame failed or was never finished; begin it again")]
    Spoiled,
    #[error("the frame lacks {0:?}")]
    Missing(Vec<Request>),
    #[error("tensor `{tensor}` has width {found}, but the capture's is {expected}")]
    Width { tensor: String, found: usize, expected: usize },
    #[error("tensor `{0}` has more than two axes; without a model it must be (width, tokens)")]
    Shape(String),
    #[error("the row of {request:?} holds {value}")]
    NotFinite { request: Request, value: f32 },
}

/// A [`Tap`] that collects frames: one row for each of an ordered list of requests.
///
/// Between [`begin_frame`](Self::begin_frame) and [`commit_frame`](Self::commit_frame), any number
/// of decodes of one sequence may feed the frame, and tokens are counted over all of them.
/// Decodes outside a frame are not looked at. On a bare graph every tensor is a
/// `(width, tokens)` matrix of prompt tokens.
///
/// ```no_run
/// use tapline::engine::{Capture, TokenSelector};
/// use tapline::llama::{Model, Session, Special};
///
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let model = Model::load("model.gguf", &Default::default())?;
/// let mut session = Session::new(&model, &Default::default())?;
/// let mut capture = Capture::new([("l_out-7", TokenSelector::Last), ("l_out-14", TokenSelector::SecondLast)])?;
///
/// let mut armed = session.arm(&mut capture);
/// armed.begin_frame();
/// armed.decode(0, &model.tokenize("Lodz is in Poland.", Special::ALL)?)?;
/// armed.commit_frame()?;
///
/// capture.save("states.npy")?; // (1, 2, width)
/// # Ok(()) }
/// ```
pub struct Capture {
    requests: Vec<Request>,
    /// For each request, its index in `tails`.
    tail_of: Vec<usize>,
    tails: Vec<Tail>,
    matcher: NodeMatcher,
    /// The tails of each watched tensor.
    watched: Vec<Vec<usize>>,
    offered: usize,
    /// `None` on a bare graph.
    pass: Option<(Phase, PassRows)>,
    state: State,
    width: Option<usize>,
    committed: Vec<f32>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Closed,
    Open,
    Spoiled,
}

/// The rows of one tensor for the latest tokens of one phase, oldest first.
struct Tail {
    tensor: String,
    phase: Phase,
    length: usize,
    layout: Option<Layout>,
    /// `None` for a token whose row never came.
    rows: VecDeque<Option<Vec<f32>>>,
}

impl Tail {
    /// Makes room for the rows of `count` more tokens.
    fn advance(&mut self, count: usize) {
        self.rows.extend(std::iter::repeat_n(None, count.min(self.length)));
        self.rows.drain(..self.rows.len().saturating_sub(self.length));
    }
}

impl Capture {
    /// A frame will have one row for each request, in this order.
    pub fn new(requests: impl IntoIterator<Item = (impl Into<String>, TokenSelector)>) -> Result<Self, CaptureError> {
        let requests: Vec<Request> = requests.into_iter().map(|(name, token)| (name.into(), token)).collect();
        let (mut tails, mut tail_of) = (Vec::<Tail>::new(), Vec::new());
        for (index, request @ (tensor, token)) in requests.iter().enumerate() {
            let (phase, count @ 1..) = token.place() else { return Err(CaptureError::FromEndZero) };
            if requests[..index].iter().any(|(name, earlier)| name == tensor && earlier.place() == token.place()) {
                return Err(CaptureError::Duplicate(request.clone()));
            }
            let known = tails.iter().position(|tail| tail.tensor == *tensor && tail.phase == phase);
            let tail = known.unwrap_or_else(|| {
                tails.push(Tail { tensor: tensor.clone(), phase, length: 0, layout: None, rows: VecDeque::new() });
                tails.len() - 1
            });
            tails[tail].length = tails[tail].length.max(count);
            tail_of.push(tail);
        }
        if requests.is_empty() {
            return Err(CaptureError::NoRequests);
        }
        let by_name = |tail: &Tail| Address { path: Vec::new(), name: tail.tensor.clone(), occurrence: 0 };
        let (matcher, watched) = match_all(tails.iter().map(by_name));
        let state = State::Closed;
        Ok(Self {
            requests,
            tail_of,
            tails,
            matcher,
            watched,
            offered: 0,
            pass: None,
            state,
            width: None,
            committed: Vec::new(),
        })
    }

    /// The requests, in the order of a frame's rows.
    pub fn requests(&self) -> &[Request] {
        &self.requests
    }

    /// Starts a frame, discarding one that was not committed.
    pub fn begin_frame(&mut self) {
        self.tails.iter_mut().for_each(|tail| tail.rows.clear());
        self.pass = None;
        self.state = State::Open;
    }

    /// Whether the open frame has all its rows.
    pub fn is_complete(&self) -> bool {
        self.state == State::Open && self.pass.is_none() && self.missing().is_empty()
    }

    /// The requests that the open frame has no row for.
    pub fn missing(&self) -> Vec<Request> {
        let lacking = self.requests.iter().enumerate().filter(|&(index, _)| self.row(index).is_none());
        lacking.map(|(_, request)| request.clone()).collect()
    }

    /// Stores the open frame if it is complete and finite. Otherwise nothing changes.
    pub fn commit_frame(&mut self) -> Result<(), CaptureError> {
        match self.state {
            State::Closed => return Err(CaptureError::NoFrame),
            State::Open if self.pass.is_none() => {}
            _ => return Err(CaptureError::Spoiled),
        }
        let rows: Option<Vec<_>> = (0..self.requests.len()).map(|request| self.row(request)).collect();
        let rows = rows.ok_or_else(|| CaptureError::Missing(self.missing()))?;
        for (request, row) in self.requests.iter().zip(&rows) {
            if let Some(&value) = row.iter().find(|value| !value.is_finite()) {
                return Err(CaptureError::NotFinite { request: request.clone(), value });
            }
        }
        let frame = rows.concat();
        self.committed.extend(frame);
        self.state = State::Closed;
        Ok(())
    }

    /// The number of committed frames.
    pub fn frames(&self) -> usize {
        self.width.map_or(0, |width| self.committed.len() / width / self.requests.len())
    }

    /// The committed frames as `(frames, requests, width)`.
    pub fn view(&self) -> ndarray::ArrayView3<'_, f32> {
        let shape = (self.frames(), self.requests.len(), self.width.unwrap_or(0));
        ndarray::ArrayView3::from_shape(shape, &self.committed).expect("only whole frames are committed")
    }

    /// Hands over the committed frames as `(frames, requests, width)`, and keeps none.
    pub fn take(&mut self) -> Array3<f32> {
        let shape = self.view().raw_dim();
        Array3::from_shape_vec(shape, std::mem::take(&mut self.committed)).expect("the shape is the view's")
    }

    fn row(&self, request: usize) -> Option<&[f32]> {
        let rows = &self.tails[self.tail_of[request]].rows;
        rows.get(rows.len().checked_sub(self.requests[request].1.place().1)?)?.as_deref()
    }

    fn phase(&self) -> Phase {
        self.pass.as_ref().map_or(Phase::Prompt, |(phase, _)| *phase)
    }

    fn fill(&mut self, tail: usize, tensor: &Tensor<'_>) -> Result<(), TapError> {
        let tail = &mut self.tails[tail];
        // Each row, with the number of tokens that follow its own.
        let (rows, distances): (_, Vec<_>) = match self.pass.as_ref().zip(tail.layout) {
            Some(((_, pass), layout)) => (pass.check(tensor, layout)?, pass.distances_from_end(layout).collect()),
            None if tensor.node().shape()[2..] != [1, 1] => return Err(CaptureError::Shape(tail.tensor.clone()).into()),
            None => {
                let rows = tensor.rows(1)?;
                tail.advance(rows.count());
                let distances = (0..rows.count()).rev().collect();
                (rows, distances)
            }
        };
        let expected = *self.width.get_or_insert(rows.width());
        if rows.width() != expected {
            return Err(CaptureError::Width { tensor: tail.tensor.clone(), found: rows.width(), expected }.into());
        }
        for (row, distance) in distances.into_iter().enumerate() {
            if let Some(place) = tail.rows.len().checked_sub(distance + 1) {
                rows.read([row], tail.rows[place].insert(Vec::new()))?;
            }
        }
        Ok(())
    }
}

/// Returns a matcher for some addresses, and for each of its numbers the indices of the addresses it stands for.
fn match_all(addresses: impl Iterator<Item = Address>) -> (NodeMatcher, Vec<Vec<usize>>) {
    let (mut matcher, mut members) = (NodeMatcher::default(), Vec::<Vec<_>>::new());
    for (index, address) in addresses.enumerate() {
        let number = matcher.add(&address);
        members.resize(members.len().max(number + 1), Vec::new());
        members[number].push(index);
    }
    (matcher, members)
}

impl Tap for Capture {
    fn prepare(&mut self, graph: &Graph) -> Result<usize, TapError> {
        if self.state == State::Open && self.pass.is_some() {
            self.state = State::Spoiled;
        }
        let sites = self.tails.iter().map(|tail| Site::tensor(graph, &tail.tensor).map_err(CaptureError::from));
        let sites = sites.collect::<Result<Vec<_>, _>>()?;
        self.tails.iter_mut().zip(&sites).for_each(|(tail, site)| tail.layout = Some(site.layout));
        (self.matcher, self.watched) = match_all(sites.iter().map(|site| site.address.clone()));
        let gathered =
            self.tails.iter().zip(&sites).filter(|(_, site)| site.layout.kept_only && self.state == State::Open);
        Ok(gathered.map(|(tail, _)| tail.length).max().unwrap_or(0))
    }

    fn begin(&mut self, pass: Pass<'_>) {
        if self.state == State::Open {
            self.matcher.rewind();
            self.tails
                .iter_mut()
                .filter(|tail| tail.phase == pass.phase)
                .for_each(|tail| tail.advance(pass.rows.len()));
            self.pass = Some((pass.phase, PassRows::of(pass)));
        }
    }

    fn wants(&mut self, node: Node<'_>) -> bool {
        if self.pass.is_none() {
            self.matcher.rewind();
        }
        let Some(number) = self.matcher.offer(node).filter(|_| self.state == State::Open) else { return false };
        self.offered = number;
        self.watched[number].iter().any(|&tail| self.tails[tail].phase == self.phase())
    }

    fn read(&mut self, tensor: &Tensor<'_>) -> Result<Flow, TapError> {
        for tail in self.watched[self.offered].clone() {
            if self.tails[tail].phase == self.phase() {
                self.fill(tail, tensor).inspect_err(|_| self.state = State::Spoiled)?;
            }
        }
        Ok(Flow::Continue)
    }

    fn end(&mut self) -> Result<(), TapError> {
        self.pass = None;
        Ok(())
    }
}
