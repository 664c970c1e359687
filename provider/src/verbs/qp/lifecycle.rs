//! Making and destroying queue pairs.

use std::sync::Mutex;

use weft_engine::{Change, Device};
use weft_verbs::{Capacity, QpConfig, QpType};
use weft_verbs_abi::driver::VERBS_QP_EX;
use weft_verbs_abi::*;

use super::object::{PublicQp, Qp};
use super::{builder, multicast};
use crate::boundary::present;
use crate::handle::Ref;
use crate::notifications::{Source, acknowledgements};
use crate::verbs::cq::Cq;
use crate::verbs::srq::Srq;
use crate::verbs::{Context, Domain};
use crate::{Error, Result, UNSUPPORTED, allocator, lock, require};

/// `ibv_create_qp`.
///
/// # Safety
///
/// Each queue that `wanted` names must be null or live.
pub unsafe fn create(domain: Ref<Domain>, wanted: &mut ibv_qp_init_attr) -> Result<Ref<Qp>> {
    let plain = PublicQp { extended: ibv_qp_ex::default(), masks: [0; 8] };
    // SAFETY: the caller's promise.
    unsafe { new(domain, wanted, plain) }
}

/// `ibv_create_qp_ex`.
///
/// # Safety
///
/// The domain and each queue that `wanted` names must be null or live.
pub unsafe fn create_ex(context: Ref<Context>, wanted: &mut ibv_qp_init_attr_ex) -> Result<Ref<Qp>> {
    let has = |bit| wanted.comp_mask & bit != 0;
    let is_extended = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
    if has(!(IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS))
        || has(IBV_QP_INIT_ATTR_CREATE_FLAGS) && wanted.create_flags != 0
        || is_extended && wanted.send_ops_flags & !builder::operations(wanted.qp_type) != 0
    {
        return Err(UNSUPPORTED);
    }
    require(has(IBV_QP_INIT_ATTR_PD), "no protection domain")?;

    // SAFETY: the caller's promise, and the one structure begins like the other.
    unsafe {
        let domain = present(context.child(wanted.pd)?)?;
        let basic = &mut *std::ptr::from_mut(wanted).cast();
        if is_extended {
            new(domain, basic, PublicQp { extended: builder::functions(), masks: [VERBS_QP_EX; 8] })
        } else {
            create(domain, basic)
        }
    }
}

/// [`create`], with the extended functions in `public`. It has the same conditions.
unsafe fn new(domain: Ref<Domain>, wanted: &mut ibv_qp_init_attr, mut public: PublicQp) -> Result<Ref<Qp>> {
    let qp_type = service(domain.device(), wanted.qp_type)?;
    let context = *domain.context;
    // SAFETY: the caller's promise.
    let send_cq: Ref<Cq> = present(unsafe { context.child(wanted.send_cq) }?)?;
    // SAFETY: as above.
    let receive_cq: Ref<Cq> = present(unsafe { context.child(wanted.recv_cq) }?)?;
    // SAFETY: as above.
    let srq: Option<Ref<Srq>> = unsafe { context.child(wanted.srq) }?;

    allocator::ensure_reserve()?;
    let capacity = granted_capacity(wanted);
    let signal_all = wanted.sq_sig_all != 0;
    let events = Source::new(&context.events);
    let hold = domain.process().hold_link();
    let engine = domain.device().create_qp(QpConfig {
        qp_type,
        pd: domain.number(),
        capacity: Capacity {
            sends: capacity.max_send_wr,
            receives: capacity.max_recv_wr,
            send_sges: capacity.max_send_sge,
            receive_sges: capacity.max_recv_sge,
            inline: capacity.max_inline_data,
        },
        send_cq: send_cq.queue.clone(),
        receive_cq: receive_cq.queue.clone(),
        srq: srq.map(|srq| srq.queue.clone()),
        signal_all,
        observer: events.clone(),
    })?;

    let initial_state = domain.device().transport().initial_qp_state;
    let moved = domain.device().modify_qp(&engine, &Change { state: Some(initial_state), ..Change::default() });
    moved.inspect_err(|_| domain.device().destroy_qp(&engine))?;
    let qp_num = engine.qpn().0;
    lock(&context.qps).insert(qp_num, (engine.clone(), hold));

    public.extended.qp_base = ibv_qp {
        context: context.as_ptr(),
        qp_context: wanted.qp_context,
        pd: domain.as_ptr(),
        send_cq: wanted.send_cq,
        recv_cq: wanted.recv_cq,
        srq: wanted.srq,
        handle: qp_num,
        qp_num,
        qp_type: wanted.qp_type,
        ..Default::default()
    };
    let state = Qp {
        engine,
        qp_type,
        domain: domain.hold(),
        capacity,
        batch_error: Default::default(),
        attributes: Mutex::default(),
        signal_all,
        events,
        send_cq: send_cq.hold(),
        receive_cq: receive_cq.hold(),
        srq: srq.map(Ref::hold),
    };

    let qp = Ref::new(domain.process(), public, state);
    qp.events.attach::<ibv_qp>(qp.as_ptr());
    wanted.cap = capacity;
    Ok(qp)
}

/// The transport service that a value of `ibv_qp_type` stands for, if the device has it.
fn service(device: &Device, qp_type: u32) -> Result<QpType> {
    match qp_type {
        IBV_QPT_RC => Ok(QpType::Rc),
        IBV_QPT_UC if device.speaks_roce() => Ok(QpType::Uc),
        IBV_QPT_UD if device.speaks_roce() => Ok(QpType::Ud),
        IBV_QPT_UC | IBV_QPT_UD => {
            tracing::warn!("iWARP has only reliable connections (RC); for UC or UD, give --transport roce");
            Err(UNSUPPORTED)
        }
        _ => {
            tracing::warn!("queue pairs of type {qp_type} are not supported; there are RC, and on RoCE also UC and UD");
            Err(UNSUPPORTED)
        }
    }
}

/// Each request has room for at least one buffer. With a shared receive queue there is no queue of its own.
fn granted_capacity(wanted: &ibv_qp_init_attr) -> ibv_qp_cap {
    let mut capacity = wanted.cap;
    capacity.max_send_sge = capacity.max_send_sge.max(1);
    capacity.max_recv_sge = capacity.max_recv_sge.max(1);

    if !wanted.srq.is_null() {
        capacity.max_recv_wr = 0;
        capacity.max_recv_sge = 0;
    }
    capacity
}

/// `ibv_qp_to_qp_ex`, which fails unless the queue pair was made with `send_ops_flags`.
pub fn extended(qp: Ref<Qp>) -> Result<Ref<Qp>> {
    // SAFETY: the queue pair is live, and nothing changes its masks.
    let is_extended = unsafe { (*qp.public()).masks[0] } == VERBS_QP_EX;
    if is_extended { Ok(qp) } else { Err(UNSUPPORTED) }
}

/// `ibv_destroy_qp`, which waits until its events are acknowledged. One that is attached to a multicast group is busy.
///
/// # Safety
///
/// If this succeeds, the queue pair must not be used again.
pub unsafe fn destroy(qp: Ref<Qp>) -> Result<()> {
    if multicast::is_attached(qp) {
        tracing::warn!("a queue pair cannot be destroyed while it is attached to a multicast group; detach it first");
        return Err(Error(libc::EBUSY));
    }

    // Closing the context takes it off the list, and out of the device.
    let listed = lock(&qp.domain.context.qps).remove(&qp.number().0);
    if let Some((engine, _hold)) = listed {
        qp.device().destroy_qp(&engine);
    }

    // SAFETY: the queue pair is live until the last step, and then the caller's promise holds.
    unsafe {
        qp.events.retire(acknowledgements!(qp.as_ptr::<ibv_qp>(), events_completed));
        qp.destroy()
    }
}
