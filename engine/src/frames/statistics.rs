//! What an engine counts beside TCP and iWARP, and which sessions `weft stat` has yet to see.

use super::session::{Marks, Session};
use crate::stats::Unpublished;

#[derive(Debug, Default)]
pub(super) struct Statistics {
    /// False in a simulation, which `weft stat` cannot see.
    pub is_published: bool,
    pub frames_in: u64,
    /// The sessions that have changed since they were last published.
    pub unpublished: Unpublished,
}

impl Statistics {
    /// Notes that a session is to be published again.
    #[inline(always)]
    pub fn note_change(&mut self, session: &mut Session) {
        if session.mark(Marks::UNPUBLISHED) && self.is_published {
            self.unpublished.push(session.index());
        }
    }

    pub fn has_unpublished(&self) -> bool {
        !self.unpublished.is_empty()
    }
}
