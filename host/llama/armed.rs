//! Decoding with a tap.

use std::ops::{Deref, DerefMut};

use super::tap::catch_panic;
use super::{Error, Phase, Row, Session, Tap, Token};

impl Session {
    /// Attaches `tap` to every decode that is made through the returned guard.
    pub fn arm<'a, T: Tap>(&'a mut self, tap: &'a mut T) -> Armed<'a, T> {
        Armed { session: self, tap }
    }
}

/// A session with a tap attached. It dereferences to the tap, so frames are committed through it.
///
/// The session learns the tap's address only for the length of each decode. Dropping or
/// forgetting the guard therefore has nothing to undo.
pub struct Armed<'a, T: Tap> {
    session: &'a mut Session,
    tap: &'a mut T,
}

impl<T: Tap> Armed<'_, T> {
    /// [`Session::decode`], tapped.
    pub fn decode(&mut self, sequence: usize, tokens: &[Token]) -> Result<(), Error> {
        let kept = self.prepare()?;
        self.session.append(sequence, tokens, Phase::Prompt, Some((self.tap, kept)))
    }

    /// [`Session::decode_token`], tapped.
    pub fn decode_token(&mut self, sequence: usize, token: Token) -> Result<(), Error> {
        let kept = self.prepare()?;
        self.session.append(sequence, &[token], Phase::Generated, Some((self.tap, kept)))
    }

    /// [`Session::decode_rows`], tapped. The rows themselves say which are kept.
    pub fn decode_rows(&mut self, rows: &[Row]) -> Result<(), Error> {
        self.prepare()?;
        self.session.run(rows, Phase::Prompt, Some(self.tap))
    }

    /// The session, for logits, positions and resets. Decodes made through it are not tapped.
    pub fn session(&mut self) -> &mut Session {
        self.session
    }

    fn prepare(&mut self) -> Result<usize, Error> {
        let graph = self.session.graph()?;
        catch_panic(|| self.tap.prepare(graph))
    }
}

impl<T: Tap> Deref for Armed<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.tap
    }
}

impl<T: Tap> DerefMut for Armed<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.tap
    }
}
