//! What the engines tell programs about connections and the port.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};

/// Names a connection. It is never used again, so it stays safe to use after the connection has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId {
    /// First, so that the oldest sorts first.
    serial: u64,
    engine: u32,
    index: u32,
}

impl ConnectionId {
    /// A name for the session at `index` on an engine.
    pub(crate) fn new(engine: usize, index: usize) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        Self { serial: SERIAL.fetch_add(1, Ordering::Relaxed), engine: engine as u32, index: index as u32 }
    }

    /// The engine that serves it.
    pub fn engine(self) -> usize {
        self.engine as usize
    }

    /// Its place among that engine's sessions.
    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        self.index as usize
    }
}

/// News of one connection.
#[derive(Debug)]
pub struct CmEvent {
    /// Which one.
    pub connection: ConnectionId,
    /// Our end.
    pub local: SocketAddr,
    /// The peer's.
    pub remote: SocketAddr,
    /// What has happened.
    pub event: weft_cm::Event,
    /// A request counts against its listener's backlog until this is dropped.
    pub slot: Option<weft_cm::BacklogSlot>,
}

impl PartialEq for CmEvent {
    fn eq(&self, other: &Self) -> bool {
        self.connection == other.connection && self.event == other.event
    }
}

/// Hears of a listener's requests, or of one connection's fate. It is called from within an engine, so it must neither
/// block nor call the device.
pub type CmObserver = std::sync::Arc<dyn Fn(CmEvent) + Send + Sync>;

/// A change of the device's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortEvent {
    /// Frames get through.
    Up,
    /// The carrier is lost. Connections may outlast that.
    Down,
    /// The link will not work again until the device has been closed.
    Failed,
}
