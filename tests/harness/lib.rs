//! The harness of the system tests.
//!
//! ```no_run
//! use weft_tests::{A, Pair, isolated};
//!
//! isolated(|| {
//!     let pair = Pair::memif().with("--mtu 9000");
//!     pair.run(&format!("rdma_server -s {A}"), &format!("rdma_client -s {A}")).expect("end 0");
//! });
//! ```
//!
//! Inside [`isolated`] a test is root, with a network, mounts and processes of its own. Its working directory is an
//! empty scratch directory, which is on `PATH` along with the product. Commands are lines for `sh`. Every wait has a
//! limit, and a failure prints the end of each process's output.
//!
//! `cargo test -p weft-tests [NAME]` builds the product for release and tests that. With `TEST_PRODUCT=DIR` it tests
//! the binaries in `DIR` as they are.

#![deny(missing_docs)]

mod card;
mod guest;
mod host;
mod isolation;
mod mpi;
mod prefix;
mod process;
mod product;
mod recipe;
mod release;
mod storage;
mod ucx;

pub use card::{Card, Cards, Model, firmware};
pub use guest::{Guest, WAIT_FOR_SIW, prepare_guest, with_guest};
pub use host::{A, B, Host, Pair, add_interface, sh_unprivileged};
pub use isolation::{isolated, isolated_for};
pub use mpi::{check_ranks, compile_ranks};
pub use prefix::Prefix;
pub use process::{Carried, Output, Process, WAIT_TIMEOUT, sh, spawn, wait_until};
pub use product::{compile, copy_product, counter, product, received_by_all, source_root, stat};
pub use recipe::recipe;
pub use release::Release;
pub use storage::{Initiator, with_initiator};
pub use ucx::{check_ucx_client_and_server, check_ucx_perftest};
