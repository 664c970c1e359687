//! The log: one line on stderr for each event.

use std::fmt::{Debug, Write};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

/// Only the first call has any effect.
pub fn start(level: LevelFilter) {
    let _ = tracing::subscriber::set_global_default(Log { level, last_error: AtomicU64::new(0) });
}

/// It takes no lock, so a forked child can use it.
struct Log {
    level: LevelFilter,
    /// Its hash. Programs retry what fails, and their user need read the cause only once.
    last_error: AtomicU64,
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata) -> bool {
        *metadata.level() <= self.level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level)
    }

    fn event(&self, event: &Event) {
        let mut line = String::from("weft: ");
        event.record(&mut |_: &Field, value: &dyn Debug| _ = writeln!(line, "{value:?}"));
        let mut hasher = DefaultHasher::new();
        line.hash(&mut hasher);
        let hash = hasher.finish();
        if *event.metadata().level() != Level::ERROR || self.last_error.swap(hash, Ordering::Relaxed) != hash {
            // SAFETY: `line` is that long.
            unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
        }
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
