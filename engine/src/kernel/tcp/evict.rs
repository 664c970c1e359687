//! The limit on connections that have no queue pair, which leaves the program its descriptors whatever peers do.

use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use weft_cm::Failure;
use weft_net::Dropped;

use super::stack::{Session, Stack};
use super::stream::State;
use super::unattached::Awaits;

/// The most on an engine. Together the engines' also take at most a quarter of the descriptors.
const MAX_UNATTACHED: usize = 4096;

/// How long a peer has to send its request, or to close, before its connection may give way to a new one.
const TIME_FOR_PEER: Duration = Duration::from_millis(500);

/// A port that has had no room for so long is reported. By then only the program's answers can be the cause.
const LONG_PAUSE: Duration = Duration::from_secs(1);

impl Stack {
    /// How many this engine may have. The program may change its `RLIMIT_NOFILE` at any time.
    pub fn unattached_limit(&self) -> usize {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) as usize;
        let engines = self.cx.settings.cores.len().max(1);
        (descriptors / 4 / engines).clamp(1, MAX_UNATTACHED)
    }

    /// Notes whether a session counts towards the limit now, and from when it may give way.
    #[cold]
    pub fn update_unattached(&mut self, index: usize) {
        let session = &self.sessions[index];
        let Some(awaits) = awaited_by(session) else { return self.unattached.remove(index) };

        // A queue pair that connects by number asks again after a reset. A client of rdma_cm would fail, so its request
        // stays for as long as it would below the limit.
        let is_costly_to_lose = awaits == Awaits::Answer && !session.iwarp.endpoint.is_by_qpn();
        let allowed = if is_costly_to_lose { self.cx.settings.ep_timeout } else { TIME_FOR_PEER };
        let (local, _) = session.stream.tuple.ends();
        self.unattached.insert(index, local.port(), awaits, self.now + allowed);
    }

    /// A new connection has found no room. Says so once if that lasts.
    pub fn note_no_room(&mut self, listening: usize, limit: usize) {
        let waiting_since = *self.listening[listening].waiting_since.get_or_insert(self.now);
        if self.now - waiting_since < LONG_PAUSE || std::mem::replace(&mut self.has_reported_limit, true) {
            return;
        }

        let advice = if limit < MAX_UNATTACHED { "; a higher `ulimit -n` makes room for more" } else { "" };
        tracing::error!("new connections wait until the program has answered some of {limit} requests{advice}");
    }

    /// At `limit`, an outgoing connection takes the place of one whose peer does not close. It never waits for room.
    pub fn make_room_to_connect(&mut self, limit: usize) {
        if let Some(index) = self.unattached.overdue(Awaits::Close, self.now)
            && self.unattached.len() >= limit
        {
            self.evict(index);
        }
    }

    /// The next connection to give way. Each is read first: if this process was stopped, a request that came in time may
    /// still be in its socket.
    pub fn find_overdue(&mut self) -> Option<usize> {
        loop {
            let index = self.unattached.any_overdue(self.now)?;
            if self.sessions[index].stream.state == State::Open {
                self.check_stream(index);
                self.update_unattached(index);
            }
            if self.unattached.any_overdue(self.now) == Some(index) {
                return Some(index);
            }
        }
    }

    /// Takes a session's descriptor for another.
    pub fn evict(&mut self, index: usize) {
        self.counters.drops[Dropped::NoMemory as usize] += 1;
        self.unattached.remove(index);

        // Behind a FIN, the kernel goes on to deliver the reject or the Terminate. A reset would discard that.
        let resets = !self.sessions[index].stream.has_sent_fin;
        self.close_socket(index, resets);
        self.fail(index, Failure::TimedOut);
    }
}

/// `None` for one that has a queue pair or no descriptor, and for a probe.
fn awaited_by(Session { stream, iwarp, .. }: &Session) -> Option<Awaits> {
    if stream.socket.is_none() || iwarp.qp().is_some() {
        None
    } else if iwarp.endpoint.is_closing() {
        Some(Awaits::Close)
    } else if iwarp.endpoint.request().is_some() {
        Some(Awaits::Answer)
    } else {
        stream.is_passive().then_some(Awaits::Request)
    }
}
