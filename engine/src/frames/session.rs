//! A session is one TCP connection, and the iWARP connection on it.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::net::{IpAddr, SocketAddr};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use bitflags::bitflags;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use slab::Slab;
use weft_cm::Endpoint;
use weft_net::Tuple;
use weft_os::{Instant, can_malloc};
use weft_tcp::{Connection, Opening, State};

use super::dial::Dial;
use crate::deferred::Lease;
use crate::events::ConnectionId;
use crate::iwarp;
use crate::stats::MAX_SESSIONS;

/// The most sessions in TIME-WAIT. Ending the oldest early is safe, because sequence numbers and timestamps are random.
const MAX_TIME_WAIT: usize = 1024;

bitflags! {
    /// What the engine has yet to do for a session, and so which of its lists that is on.
    #[derive(Clone, Copy, Debug, Default)]
    pub(super) struct Marks: u8 {
        /// Something happened to it.
        const READY = 1;
        /// It has had its share of a turn, and has more to send.
        const SENDING = 2;
        /// Its acknowledgement waits one turn to piggyback on data.
        const DELAYED_ACK = 4;
        /// `weft stat` has yet to see its latest state.
        const UNPUBLISHED = 8;
        /// It may take the fast paths in `steady`.
        const STEADY = 16;
    }
}

pub(super) struct Session {
    pub marks: Marks,
    pub tcp: Connection,
    pub iwarp: iwarp::Connection,
    /// Its entry among the timers. That is moved only to an earlier time, so a busy session costs them nothing.
    pub timer: Instant,
    /// The next hop, unless the peer has one of our own addresses.
    pub hop: Option<IpAddr>,
    /// The hop's hardware address is known.
    pub is_resolved: bool,
    pub tos: u8,
    /// Only if rdma_cm opens it, towards another host. Once it is open, only if it has moved.
    pub dial: Option<Box<Dial>>,
}

impl Session {
    /// Its place among the engine's sessions.
    #[inline(always)]
    pub fn index(&self) -> usize {
        self.iwarp.id.index()
    }

    /// Its [`Dial`], while its SYN is unanswered as far as TCP knows.
    pub fn dialling(&self) -> Option<&Dial> {
        self.dial.as_deref().filter(|_| self.tcp.state() == State::SynSent)
    }

    /// The peer's end of an outgoing connection, as the program knows it.
    pub fn server(&self) -> SocketAddr {
        let tuple = self.tcp.tuple();
        self.dial.as_ref().map_or(tuple.ends().1, |dial| dial.ends(tuple).server)
    }

    /// Returns whether the mark is new.
    #[inline]
    pub fn mark(&mut self, mark: Marks) -> bool {
        let is_new = !self.marks.contains(mark);
        if is_new {
            self.marks |= mark;
        }
        is_new
    }

    /// Whether it is open, has nothing to send, and has nothing unusual under way in any of its protocols.
    pub fn is_steady(&self, now: Instant) -> bool {
        let is_served = !self.marks.intersects(Marks::READY | Marks::SENDING);
        is_served && self.is_resolved && self.iwarp.is_steady(now) && self.tcp.is_steady()
    }
}

/// One engine's sessions, by their index and by their addresses.
#[derive(Default)]
pub(super) struct Sessions {
    /// Each is in a box, so that growing the table moves little and leaves no large hole in the heap.
    slab: Slab<Box<Session>>,
    /// Only indices, since each session has its tuple.
    by_tuple: HashTable<u32>,
    hasher: RandomState,
    time_wait: BTreeSet<ConnectionId>,
    /// The session that got the last FPDU, and most likely gets the next.
    pub last_used: usize,
}

impl Sessions {
    /// Adds a session on the engine with this number. `None` if there is no room.
    pub fn insert(
        &mut self,
        engine: usize,
        tcp: Connection,
        endpoint: Endpoint,
        opening: &Opening,
        hop: Option<IpAddr>,
        lease: Arc<Lease>,
    ) -> Option<&mut Session> {
        let index = self.slab.vacant_key();
        if index >= MAX_SESSIONS || !self.has_memory_for_one_more() {
            return None;
        }

        self.add_tuple(&opening.tuple, index);
        self.slab.insert(Box::new(Session {
            marks: Marks::empty(),
            tcp,
            iwarp: iwarp::Connection::new(ConnectionId::new(engine, index), endpoint, lease),
            timer: Instant::NEVER,
            hop,
            is_resolved: opening.mac.is_some(),
            tos: opening.tos,
            dial: None,
        }));
        Some(&mut self.slab[index])
    }

    fn has_memory_for_one_more(&mut self) -> bool {
        // A slab aborts if it cannot grow, and so does a box. The slab doubles, and each of its entries has two words.
        let is_slab_full = self.slab.len() == self.slab.capacity();
        let slab_fits = !is_slab_full || can_malloc(2 * self.slab.len() * size_of::<[usize; 2]>());
        slab_fits
            && can_malloc(size_of::<Session>())
            && self.by_tuple.try_reserve(1, rehash(&self.slab, &self.hasher)).is_ok()
    }

    pub fn remove(&mut self, index: usize) -> Box<Session> {
        self.remove_tuple(index);
        let session = self.slab.remove(index);
        self.time_wait.remove(&session.iwarp.id);
        session
    }

    /// Gives a session another TCP connection, whose ports no other session has.
    pub fn replace_tcp(&mut self, index: usize, tcp: Connection) {
        self.remove_tuple(index);
        self.add_tuple(tcp.tuple(), index);
        self.slab[index].tcp = tcp;
    }

    fn add_tuple(&mut self, tuple: &Tuple, index: usize) {
        self.by_tuple.insert_unique(self.hasher.hash_one(tuple), index as u32, rehash(&self.slab, &self.hasher));
    }

    fn remove_tuple(&mut self, index: usize) {
        let hash = self.hasher.hash_one(self.slab[index].tcp.tuple());
        if let Ok(entry) = self.by_tuple.find_entry(hash, |&other| other as usize == index) {
            entry.remove();
        }
    }

    /// Lets go of what a session does not need in TIME-WAIT. Returns the oldest such session if there are too many.
    pub fn enter_time_wait(&mut self, index: usize) -> Option<usize> {
        let session = &mut self.slab[index];
        session.iwarp.release_resources();
        session.dial = None;

        self.time_wait.insert(session.iwarp.id);
        let oldest = self.time_wait.first().filter(|_| self.time_wait.len() > MAX_TIME_WAIT)?;
        Some(oldest.index())
    }

    #[inline]
    pub fn get_mut(&mut self, index: usize) -> Option<&mut Session> {
        self.slab.get_mut(index).map(Box::as_mut)
    }

    /// A session that is marked as steady.
    #[inline(always)]
    pub fn get_steady(&mut self, index: usize, now: Instant) -> Option<&mut Session> {
        let session = self.slab.get_mut(index).filter(|session| session.marks.contains(Marks::STEADY))?;
        debug_assert!(session.is_steady(now), "a session has changed without being scheduled");
        Some(session)
    }

    /// The session between two ports, if it is marked as steady.
    #[inline(always)]
    pub fn look_up_steady(&mut self, tuple: &Tuple, now: Instant) -> Option<&mut Session> {
        if self.is_last_used(tuple) {
            return self.get_steady(self.last_used, now);
        }
        self.last_used = self.search(*tuple)?;
        self.get_steady(self.last_used, now)
    }

    /// The index of a connection that has not gone.
    pub fn find(&self, id: ConnectionId) -> Option<usize> {
        self.slab.get(id.index()).filter(|session| session.iwarp.id == id).map(|_| id.index())
    }

    /// The index of the connection between two ports.
    #[inline(always)]
    pub fn look_up(&self, tuple: &Tuple) -> Option<usize> {
        if self.is_last_used(tuple) { Some(self.last_used) } else { self.search(*tuple) }
    }

    #[inline(always)]
    fn is_last_used(&self, tuple: &Tuple) -> bool {
        self.slab.get(self.last_used).is_some_and(|session| session.tcp.tuple() == tuple)
    }

    #[inline(never)]
    fn search(&self, tuple: Tuple) -> Option<usize> {
        let has_tuple = |&index: &u32| *self.slab[index as usize].tcp.tuple() == tuple;
        self.by_tuple.find(self.hasher.hash_one(tuple), has_tuple).map(|&index| index as usize)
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

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Session> {
        self.slab.iter_mut().map(|(_, session)| &mut **session)
    }

    /// A list that stays valid while sessions are changed.
    pub fn ids(&self) -> Vec<ConnectionId> {
        self.iter().map(|session| session.iwarp.id).collect()
    }
}

/// Gives the hash of an entry in [`Sessions::by_tuple`], for when that table grows.
fn rehash(slab: &Slab<Box<Session>>, hasher: &RandomState) -> impl Fn(&u32) -> u64 {
    |&index| hasher.hash_one(slab[index as usize].tcp.tuple())
}

impl Index<usize> for Sessions {
    type Output = Session;

    #[inline]
    fn index(&self, index: usize) -> &Session {
        &self.slab[index]
    }
}

impl IndexMut<usize> for Sessions {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Session {
        &mut self.slab[index]
    }
}
