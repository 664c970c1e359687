//! A queue of events, behind a descriptor that is readable while it holds any.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socketpair};
use weft_engine::Device;

use crate::boundary::Step;
use crate::{Result, lock};

pub trait Event {
    /// What a `read` of the descriptor gives while this is the oldest.
    fn token(&self) -> [u8; 16] {
        [0; 16]
    }
}

/// The descriptor is a socket and not an eventfd, so that we can read it without blocking whatever its flags are, and
/// wait on it without taking anything.
pub struct EventQueue<E> {
    events: Mutex<VecDeque<E>>,
    ours: OwnedFd,
    theirs: OwnedFd,
}

impl<E: Event> EventQueue<E> {
    pub fn new() -> Result<Arc<Self>> {
        let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok(Arc::new(Self { events: Mutex::default(), ours, theirs }))
    }

    pub fn fd(&self) -> RawFd {
        self.theirs.as_raw_fd()
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.events).is_empty()
    }

    pub fn push(&self, event: E) {
        let mut events = lock(&self.events);
        events.push_back(event);
        if events.len() == 1 {
            self.announce(&events);
        }
    }

    /// Removes the oldest. `claim` sees it while [`Self::extract`] is shut out.
    pub fn take<R>(&self, claim: impl FnOnce(E) -> R) -> Option<R> {
        let mut events = lock(&self.events);
        let event = events.pop_front();
        self.refresh(&events);
        event.map(claim)
    }

    pub fn extract(&self, is_wanted: impl Fn(&E) -> bool) -> VecDeque<E> {
        let mut events = lock(&self.events);
        if !events.iter().any(&is_wanted) {
            return VecDeque::new();
        }
        let (wanted, rest) = events.drain(..).partition(is_wanted);
        *events = rest;
        self.refresh(&events);
        wanted
    }

    /// Leaves the engine to its own thread while the caller waits for the next event.
    pub fn wait(&self, device: &Device) -> Step {
        device.stand_down();
        Step::Await(self.fd())
    }

    fn refresh(&self, events: &VecDeque<E>) {
        let _ = recv(&self.theirs, &mut [0; 16], RecvFlags::DONTWAIT);
        self.announce(events);
    }

    fn announce(&self, events: &VecDeque<E>) {
        if let Some(oldest) = events.front() {
            let _ = send(&self.ours, &oldest.token(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}
