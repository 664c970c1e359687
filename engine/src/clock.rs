//! Where the time comes from.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::time::{ClockId, clock_gettime};
use weft_link::Instant;

#[derive(Clone, Debug)]
pub enum Clock {
    System,
    /// Nanoseconds that a simulation sets.
    Virtual(Arc<AtomicU64>),
}

impl Clock {
    #[inline]
    pub fn now(&self) -> Instant {
        match self {
            Self::System => now(),
            Self::Virtual(time) => Instant(time.load(Ordering::Relaxed)),
        }
    }
}

/// `CLOCK_MONOTONIC`.
#[inline]
pub fn now() -> Instant {
    let time = clock_gettime(ClockId::Monotonic);
    Instant(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}
