//! The rings on which other members send to this one.
//!
//! Only rings that carried frames lately are polled. The rest are parked, and their senders post to the mailbox.

use super::directory::Member;
use crate::shm::{Mailbox, Receiver};
use crate::{BURST, Incoming};

struct Source {
    member: Member,
    key: u64,
    receiver: Receiver,
    /// It carried a frame since the last [`Inbound::park_idle`].
    active: bool,
    /// Frames from it are on loan.
    lent: bool,
    /// Its sender has gone, so it is dropped once it is empty.
    closed: bool,
}

#[derive(Default)]
pub struct Inbound {
    polled: Vec<Source>,
    parked: Vec<Source>,
    /// The index in `polled` to start from, so that each gets its turn.
    next: usize,
    burst: Vec<Incoming>,
}

impl Inbound {
    pub fn add(&mut self, member: Member, key: u64, receiver: Receiver) {
        self.polled.push(Source { member, key, receiver, active: true, lent: false, closed: false });
    }

    pub fn close(&mut self, key: u64) {
        self.polled.extend(self.parked.extract_if(.., |source| source.key == key));
        self.polled.iter_mut().filter(|source| source.key == key).for_each(|source| source.closed = true);
    }

    pub fn has_frames_from(&self, member: Member) -> bool {
        self.polled.iter().chain(&self.parked).any(|source| source.member == member && !source.receiver.is_empty())
    }

    #[inline]
    pub fn receive(&mut self, mailbox: &Mailbox) -> &[Incoming] {
        self.burst.clear();
        if mailbox.collect() {
            self.unpark();
        }
        let count = self.polled.len();
        self.next = if self.next + 1 < count { self.next + 1 } else { 0 };
        let (before, after) = self.polled.split_at_mut(self.next);
        for source in after.iter_mut().chain(before) {
            if source.lent {
                source.receiver.finish();
            }
            let room = BURST - self.burst.len();
            // SAFETY: a source is not dropped while it is `lent`, which lasts until the next call.
            source.lent = unsafe { source.receiver.receive(&mut self.burst, room) } > 0;
            source.active |= source.lent;
        }
        &self.burst
    }

    /// Goes by the bell and not by the frames: a sender may take the bell for frames that were read already.
    #[cold]
    fn unpark(&mut self) {
        self.polled.extend(self.parked.extract_if(.., |source| !source.receiver.is_parked()));
    }

    /// Stops polling the rings that were silent since the last call. A lone one costs too little to bother.
    pub fn park_idle(&mut self) {
        let crowded = self.polled.len() > 1;
        self.park_where(|source| crowded && !std::mem::take(&mut source.active));
    }

    /// False if a ring has to be read first.
    pub fn park_all(&mut self) -> bool {
        self.park_where(|_| true);
        self.polled.is_empty()
    }

    fn park_where(&mut self, mut wanted: impl FnMut(&mut Source) -> bool) {
        self.polled.retain(|source| !source.closed || source.lent || !source.receiver.is_empty());
        self.parked
            .extend(self.polled.extract_if(.., |source| !source.lent && wanted(source) && source.receiver.park()));
    }
}
