//! The RDMA [`Device`]: its objects and threads, and the engines that move its work.
//!
//! `device` is what programs call. Each of its engines has a `carrier`, which is of the kind in `frames`, `local`,
//! `kernel` or `roce`. `iwarp` is the part of the first three that does not depend on their kind of stream.
//!
//! Locks are taken in one order: the device's control state, an engine, a queue pair, and then a completion or shared
//! receive queue. The data path never takes the first, and never waits for the second. It takes the third only while
//! there is no connection, or when a Send starts to wait for a receive.

#![deny(missing_docs)]

mod carrier;
mod deferred;
mod device;
mod error;
mod events;
pub mod fault;
mod frames;
pub mod ib;
mod ib_cm;
mod iwarp;
mod kernel;
mod limits;
mod local;
mod qp;
mod rng;
mod roce;
pub mod stats;
pub mod summary;
mod timer_queue;
mod transport;

pub use carrier::FastPaths;
pub use device::{BindOptions, Binding, Device, Hold, Offer, addresses, check_cores, link_mtu};
pub use error::{Error, Result};
pub use events::{CmEvent, CmObserver, ConnectionId, PortEvent};
pub use frames::{interface_of, open_port};
pub use limits::{MAX_ATTACHMENTS, MAX_QPS};
pub use qp::{Change, Peer, Qp, RoceChange, mtu_code};
pub use rng::Rng;
pub use transport::{Transport, TransportKind};
pub use weft_cm::{BacklogSlot, ConnParams, Depths, Event, Failure};
pub use weft_roce::Statistics as QpStatistics;
