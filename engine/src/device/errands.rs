//! Work that an engine cannot do under its own lock, because it needs the device's tables. Whoever drives an engine
//! runs it after the turn.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use weft_link::Instant;
use weft_rdmap::Qpn;

use super::{Control, Device};
use crate::{CmEvent, PortEvent, lock};

pub(super) enum Errand {
    /// Nothing uses this port any more.
    Release(u16),
    /// A queue pair that connects without rdma_cm may have to dial, accept or give up.
    Attend(Qpn),
    /// News of such a queue pair's connection.
    News(Qpn, CmEvent),
    /// A request for one of them.
    Call(CmEvent),
}

type Watcher = Box<dyn Fn(PortEvent) + Send>;

pub(crate) struct Errands {
    queue: Mutex<Vec<Errand>>,
    /// When there is next something to do.
    due: AtomicU64,
    port: Mutex<(PortEvent, Vec<Watcher>)>,
}

impl Default for Errands {
    fn default() -> Self {
        Self { queue: Mutex::default(), due: AtomicU64::new(u64::MAX), port: Mutex::new((PortEvent::Up, Vec::new())) }
    }
}

impl Errands {
    pub(super) fn push(&self, errand: Errand) {
        lock(&self.queue).push(errand);
        self.schedule(Instant(0));
    }

    pub(super) fn schedule(&self, time: Instant) {
        self.due.fetch_min(time.0, Ordering::SeqCst);
    }

    #[inline]
    pub(super) fn due(&self) -> Instant {
        Instant(self.due.load(Ordering::SeqCst))
    }

    pub(super) fn port_state(&self) -> PortEvent {
        lock(&self.port).0
    }

    pub(super) fn watch(&self, watcher: Watcher) {
        lock(&self.port).1.push(watcher);
    }

    pub fn report(&self, event: PortEvent) {
        let (state, watchers) = &mut *lock(&self.port);
        if std::mem::replace(state, event) != event {
            tracing::info!("the port is {}", if event == PortEvent::Up { "up" } else { "down" });
            watchers.iter().for_each(|watcher| watcher(event));
        }
    }
}

impl Device {
    /// Does nothing while another thread is in a call that uses the tables.
    #[cold]
    pub(super) fn try_errands(&self) {
        if let Ok(mut control) = self.control.try_lock() {
            self.run_errands(&mut control);
        }
    }

    pub(super) fn run_errands(&self, control: &mut Control) {
        self.errands.due.store(u64::MAX, Ordering::SeqCst);
        let errands = std::mem::take(&mut *lock(&self.errands.queue));
        for errand in errands {
            match errand {
                Errand::Release(port) => self.release_port(control, port),
                Errand::Attend(qpn) => self.attend(control, qpn),
                Errand::News(qpn, event) => self.hear_news(control, qpn, event),
                Errand::Call(event) => self.hear_call(control, event),
            }
        }
        self.attend_overdue(control);
    }

    /// An observer that turns each event into an errand.
    pub(super) fn relay(&self, errand: impl Fn(CmEvent) -> Errand + Send + Sync + 'static) -> crate::CmObserver {
        let errands = self.errands.clone();
        Arc::new(move |event| errands.push(errand(event)))
    }
}
