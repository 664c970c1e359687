//! The whole RDMA device: its engines, and the tables that they all share.
//!
//! Start with `state`, which has what the device holds. `create` makes a device, and `lifecycle` starts and stops its
//! link. Most other files add one group of calls to [`Device`].

mod absence;
mod binding;
mod by_qpn;
mod connections;
mod core;
mod create;
mod deferred;
mod drive;
mod event_loop;
mod faults;
mod ib;
mod keys;
mod lifecycle;
mod network;
mod ports;
mod post;
mod qp_table;
mod qps;
mod roce;
mod state;
mod teardown;
mod threads;
mod transport;
mod udp_ports;

pub use binding::{BindOptions, Binding};
pub use connections::Offer;
pub use create::{addresses, link_mtu};
pub use lifecycle::Hold;
pub use state::Device;
pub use threads::check_cores;
