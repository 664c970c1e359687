//! Connections that hold a descriptor and have no queue pair. Peers decide how many come, and how long they stay.

use std::collections::BTreeSet;

use foldhash::HashMap;
use weft_os::Instant;

/// What such a connection waits for. They give way in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Awaits {
    /// The peer's FIN, after a reject or a disconnect.
    Close,
    /// The peer's request.
    Request,
    /// The program's answer to that.
    Answer,
}

struct Entry {
    awaits: Awaits,
    port: u16,
    safe_until: Instant,
}

/// One engine's, by the index of their session.
#[derive(Default)]
pub(super) struct Unattached {
    entries: HashMap<usize, Entry>,
    /// For each [`Awaits`], by the time from which they may give way.
    by_time: [BTreeSet<(Instant, usize)>; 3],
    by_port: BTreeSet<(u16, usize)>,
}

impl Unattached {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether any has this local port.
    pub fn has_port(&self, port: u16) -> bool {
        self.by_port.range((port, 0)..=(port, usize::MAX)).next().is_some()
    }

    /// Notes what a connection waits for. If that is known already its time stays, so a peer cannot stretch it.
    pub fn insert(&mut self, index: usize, port: u16, awaits: Awaits, safe_until: Instant) {
        if self.entries.get(&index).is_some_and(|entry| entry.awaits == awaits) {
            return;
        }

        self.remove(index);
        self.entries.insert(index, Entry { awaits, port, safe_until });
        self.by_time[awaits as usize].insert((safe_until, index));
        self.by_port.insert((port, index));
    }

    /// Forgets a connection, if it is here.
    pub fn remove(&mut self, index: usize) {
        let Some(Entry { awaits, port, safe_until }) = self.entries.remove(&index) else { return };
        self.by_time[awaits as usize].remove(&(safe_until, index));
        self.by_port.remove(&(port, index));
    }

    /// Of those that wait for one thing, the first whose time is over.
    pub fn overdue(&self, awaits: Awaits, now: Instant) -> Option<usize> {
        let &(safe_until, index) = self.by_time[awaits as usize].first()?;
        (safe_until <= now).then_some(index)
    }

    /// The next to give way, if the time of any is over.
    pub fn any_overdue(&self, now: Instant) -> Option<usize> {
        [Awaits::Close, Awaits::Request, Awaits::Answer].into_iter().find_map(|awaits| self.overdue(awaits, now))
    }
}
