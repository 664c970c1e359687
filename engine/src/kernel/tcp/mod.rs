//! iWARP on the kernel's TCP: a socket for each connection, and an epoll instance for each engine.
//!
//! A turn sends the acknowledgements that have waited, lets `receive` read the sockets that are ready, runs the `timers`,
//! and lets `transmit` serve every session that something has happened to. `ports`, `listen` and `connect` set
//! sessions up, and `evict` limits those that no program has taken.
//!
//! The kernel acknowledges bytes that the program has yet to place, or will refuse. So two weft peers wrap their FPDUs in
//! a `record`, which says what has been delivered. Any other peer gets plain iWARP.
//!
//! All that lies above the streams is in [`crate::iwarp`].

mod carrier;
mod connect;
mod evict;
mod listen;
mod options;
mod outbox;
mod poller;
mod ports;
mod publish;
mod receive;
mod record;
mod socket;
mod stack;
mod stream;
#[cfg(test)]
mod tests;
mod timers;
mod transmit;
mod unattached;

pub(super) use carrier::open;
