//! Shared receive queues.

use std::sync::Arc;

use weft_verbs::SharedReceiveQueue;
use weft_verbs_abi::*;

use super::Domain;
use crate::handle::{Held, Ref, object};
use crate::notifications::{Source, acknowledgements};
use crate::quota::Share;
use crate::{Result, require};

/// What lies behind an `ibv_srq`.
pub struct Srq {
    /// The receives, which the engines share.
    pub(super) queue: Arc<SharedReceiveQueue>,
    sges: u32,
    events: Arc<Source>,
    _domain: Held<Domain>,
    _share: Share,
}

object!(Srq: ibv_srq);

impl Srq {
    /// How many receives it has room for.
    pub fn depth(&self) -> u32 {
        self.queue.depth()
    }
}

/// `ibv_create_srq`.
pub fn create(domain: Ref<Domain>, wanted: &mut ibv_srq_init_attr) -> Result<Ref<Srq>> {
    let share = domain.process().receive_queues.take()?;
    let events = Source::new(&domain.context.events);
    let sges = wanted.attr.max_sge.max(1);
    let queue = SharedReceiveQueue::new(domain.number(), wanted.attr.max_wr, sges, events.clone())?;

    let state = Srq { queue, sges, events, _share: share, _domain: domain.hold() };
    let public = ibv_srq {
        context: domain.context.as_ptr(),
        pd: domain.as_ptr(),
        srq_context: wanted.srq_context,
        ..Default::default()
    };
    let srq = Ref::new(domain.process(), public, state);
    srq.events.attach::<ibv_srq>(srq.as_ptr());
    wanted.attr.max_sge = sges;
    Ok(srq)
}

/// `ibv_modify_srq`.
pub fn modify(srq: Ref<Srq>, new: &ibv_srq_attr, mask: c_int) -> Result<()> {
    require(mask & !(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT) == 0, "an unknown mask")?;
    let given = |bit, value| (mask & bit != 0).then_some(value);
    Ok(srq.queue.modify(given(IBV_SRQ_MAX_WR, new.max_wr), given(IBV_SRQ_LIMIT, new.srq_limit))?)
}

/// `ibv_query_srq`.
pub fn query(srq: Ref<Srq>, out: &mut ibv_srq_attr) -> Result<()> {
    *out = ibv_srq_attr { max_wr: srq.queue.depth(), max_sge: srq.sges, srq_limit: srq.queue.limit() };
    Ok(())
}

/// `ibv_destroy_srq`, which waits until its events are acknowledged.
///
/// # Safety
///
/// If this succeeds, the queue must not be used again.
pub unsafe fn destroy(srq: Ref<Srq>) -> Result<()> {
    srq.check_unused()?;
    // SAFETY: the queue is live until the last step, and then the caller's promise holds.
    unsafe {
        srq.events.retire(acknowledgements!(srq.public(), events_completed));
        srq.destroy()
    }
}
