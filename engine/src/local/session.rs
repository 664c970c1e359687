//! A session is one stream, and the iWARP connection on it.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use bitflags::bitflags;
use foldhash::HashSet;
use slab::Slab;
use weft_cm::Endpoint;
use weft_local::ChannelId;
use weft_net::Tuple;
use weft_os::Instant;

use super::stream::{Stream, StreamId};
use crate::deferred::Lease;
use crate::events::ConnectionId;
use crate::iwarp;
use crate::limits::has_memory_for_one_more;
use crate::stats::MAX_SESSIONS;

bitflags! {
    /// What the engine has yet to do for a session, and so which of its lists that is on.
    #[derive(Clone, Copy, Debug, Default)]
    pub(super) struct Marks: u8 {
        /// Something happened to it.
        const READY = 1;
        /// It has more to send, and waits its turn at its channel.
        const SENDING = 2;
        /// Its acknowledgement waits one turn to piggyback on data.
        const DELAYED_ACK = 4;
        /// `weft stat` has yet to see its latest state.
        const UNPUBLISHED = 8;
        /// It may take the fast paths for a small message.
        const STEADY = 16;
    }
}

pub(super) struct Session {
    pub marks: Marks,
    pub stream: Stream,
    pub iwarp: iwarp::Connection,
    /// Its entry among the timers. That is moved only to an earlier time, so a busy session costs them nothing.
    pub timer: Instant,
}

impl Session {
    /// Returns whether the mark is new.
    #[inline(always)]
    pub fn mark(&mut self, mark: Marks) -> bool {
        let is_new = !self.marks.contains(mark);
        self.marks |= mark;
        is_new
    }

    /// Whether it is open, has nothing to send, and has nothing unusual under way.
    pub fn is_steady(&self, now: Instant) -> bool {
        let is_served = !self.marks.intersects(Marks::READY | Marks::SENDING);
        is_served && self.stream.is_steady() && self.iwarp.is_steady(now)
    }
}

/// One engine's sessions.
#[derive(Default)]
pub(super) struct Sessions {
    /// Each is in a box, so that growing the table moves little and leaves no large hole in the heap.
    slab: Slab<Box<Session>>,
    /// The ends of those that we have opened.
    outgoing: HashSet<Tuple>,
    last_serial: u32,
}

impl Sessions {
    /// An id that no stream has had, for the session at an index.
    pub fn new_stream_id(&mut self, index: usize) -> StreamId {
        self.last_serial = self.last_serial.wrapping_add(1);
        StreamId::new(index, self.last_serial)
    }

    /// Adds a session on the engine with this number. `None` if there is no room.
    pub fn insert(
        &mut self,
        engine: usize,
        make_stream: impl FnOnce(StreamId) -> Stream,
        endpoint: Endpoint,
        lease: Arc<Lease>,
    ) -> Option<&mut Session> {
        let index = self.slab.vacant_key();
        if index >= MAX_SESSIONS || !has_memory_for_one_more(&self.slab) || self.outgoing.try_reserve(1).is_err() {
            return None;
        }

        let stream = make_stream(self.new_stream_id(index));
        if stream.is_initiator {
            self.outgoing.insert(stream.tuple);
        }
        let iwarp = iwarp::Connection::new(ConnectionId::new(engine, index), endpoint, lease);
        self.slab.insert(Box::new(Session { marks: Marks::empty(), stream, iwarp, timer: Instant::NEVER }));
        Some(&mut self.slab[index])
    }

    pub fn remove(&mut self, index: usize) -> Box<Session> {
        let session = self.slab.remove(index);
        if session.stream.is_initiator {
            self.outgoing.remove(&session.stream.tuple);
        }
        session
    }

    /// Whether we have opened a connection between these ends already.
    pub fn has_outgoing(&self, tuple: &Tuple) -> bool {
        self.outgoing.contains(tuple)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, index: usize) -> Option<&mut Session> {
        self.slab.get_mut(index).map(Box::as_mut)
    }

    /// The session that a record on a channel names.
    #[inline(always)]
    pub fn look_up(&mut self, channel: ChannelId, id: StreamId) -> Option<&mut Session> {
        self.get_mut(id.index()).filter(|session| session.stream.id == id && session.stream.uses(channel))
    }

    /// The index of a connection that has not gone.
    pub fn find(&self, id: ConnectionId) -> Option<usize> {
        self.slab.get(id.index()).filter(|session| session.iwarp.id == id).map(|_| id.index())
    }

    pub fn len(&self) -> usize {
        self.slab.len()
    }

    /// One more than the highest index that may be in use.
    pub fn capacity(&self) -> usize {
        self.slab.capacity()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Session> {
        self.slab.iter().map(|(_, session)| &**session)
    }

    /// The indices of those that `is_wanted` picks, as a list that stays valid while sessions are changed.
    pub fn select(&self, is_wanted: impl Fn(&Session) -> bool) -> Vec<usize> {
        self.slab.iter().filter(|(_, session)| is_wanted(session)).map(|(index, _)| index).collect()
    }
}

impl Index<usize> for Sessions {
    type Output = Session;

    #[inline(always)]
    fn index(&self, index: usize) -> &Session {
        &self.slab[index]
    }
}

impl IndexMut<usize> for Sessions {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut Session {
        &mut self.slab[index]
    }
}
