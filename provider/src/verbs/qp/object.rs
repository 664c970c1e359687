//! The state behind a queue pair.

use std::sync::atomic::AtomicI32;
use std::sync::{Arc, Mutex};

use weft_verbs::{QpType, Qpn};
use weft_verbs_abi::*;

use crate::handle::{Held, Ref, member, object};
use crate::notifications::Source;
use crate::verbs::Domain;
use crate::verbs::cq::Cq;
use crate::verbs::srq::Srq;

/// libibverbs looks behind a provider's queue pair to see whether it is extended.
#[repr(C)]
pub struct PublicQp {
    /// What programs see.
    pub extended: ibv_qp_ex,
    /// Copies of libibverbs' private `comp_mask`. Later releases add functions above, and so move it.
    pub masks: [u32; 8],
}

/// What lies behind an `ibv_qp`.
pub struct Qp {
    /// Its queues and state, which the engines share.
    pub(super) engine: Arc<weft_engine::Qp>,
    /// Its transport service.
    pub(super) qp_type: QpType,
    /// Its protection domain.
    pub(super) domain: Held<Domain>,
    /// The sizes that the program was told of.
    pub(super) capacity: ibv_qp_cap,
    /// The errno of the first mistake since `ibv_wr_start`, or 0. Only `ibv_wr_complete` can report it.
    pub(super) batch_error: AtomicI32,
    /// As the program set them. Some mean nothing to the device, but they read back. `None` until it sets any.
    pub(super) attributes: Mutex<Option<Box<ibv_qp_attr>>>,
    /// `sq_sig_all`.
    pub(super) signal_all: bool,
    /// Its events on the context.
    pub(super) events: Arc<Source>,
    /// Where its sends complete.
    pub(super) send_cq: Held<Cq>,
    /// Where its receives complete.
    pub(super) receive_cq: Held<Cq>,
    /// Where its receives come from, if not from a queue of its own.
    pub(super) srq: Option<Held<Srq>>,
}

object!(Qp: PublicQp, as ibv_qp, as ibv_qp_ex);

impl Ref<Qp> {
    /// `qp_num`.
    pub fn number(self) -> Qpn {
        self.engine.qpn()
    }

    /// Brings the state in the C structure up to date, and returns it.
    pub(super) fn publish_state(self) -> u32 {
        let state = self.engine.state() as u32;
        member!(self, extended.qp_base.state).set(state);
        state
    }
}
