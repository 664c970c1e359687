//! A connection with all that acting on it takes. The other files of this folder are what is done with it.

use super::connection::Connection;
use super::shared::Shared;
use crate::carrier::Cx;

/// Lives for one call from the carrier.
pub(crate) struct Handler<'a, S> {
    pub(super) connection: &'a mut Connection,
    pub(super) socket: S,
    pub(super) shared: &'a mut Shared,
    pub(super) cx: &'a Cx,
    pub(super) follow_up: FollowUp,
}

/// What the carrier must do once a handler has finished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub(crate) struct FollowUp {
    /// Let the connection and its stream send, and set their timers again.
    pub serve: bool,
    /// Replace the stream with a new one between the same addresses.
    pub reconnect: bool,
    /// Look at [`Shared::held`], which has changed.
    pub check_memory: bool,
    /// Free what only connecting needed.
    pub has_connected: bool,
}

impl<'a, S> Handler<'a, S> {
    #[inline(always)]
    pub fn new(connection: &'a mut Connection, socket: S, shared: &'a mut Shared, cx: &'a Cx) -> Self {
        Self { connection, socket, shared, cx, follow_up: FollowUp::default() }
    }

    /// Ends the call.
    #[inline(always)]
    pub fn finish(self) -> FollowUp {
        self.follow_up
    }
}
