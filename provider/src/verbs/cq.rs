//! Completion queues.

use std::sync::Arc;

use weft_os::QueueLock;
use weft_verbs::{AsyncEvent, CompletionQueue, Cqe, Extra, Observer, Qpn};
use weft_verbs_abi::*;

use super::Context;
use super::channel::Channel;
use crate::handle::{Held, Ref, member, object};
use crate::notifications::{Source, acknowledgements};
use crate::quota::Share;
use crate::{Error, Result, require};

/// What lies behind an `ibv_cq`.
pub struct Cq {
    /// The completions, which the engines share.
    pub(super) queue: Arc<CompletionQueue>,
    /// The completion that the extended interface is looking at.
    pub(super) current: QueueLock<Current>,
    /// Its events on the context.
    errors: Arc<Source>,
    /// Its events on its completion channel.
    completions: Option<Arc<Source>>,
    _channel: Option<Held<Channel>>,
    _context: Held<Context>,
    _share: Share,
}

object!(Cq: ibv_cq_ex, as ibv_cq);

/// All that the extended interface can read of a completion.
#[derive(Default)]
pub(super) struct Current {
    /// What `ibv_poll_cq` would give.
    pub wc: ibv_wc,
    /// Nanoseconds on the device's clock.
    pub time: u64,
}

/// An empty queue could only overrun, so it gets one entry.
fn capacity(size: c_int) -> Result<u32> {
    u32::try_from(size).map(|size| size.max(1)).map_err(|_| Error::invalid("a negative size"))
}

/// `ibv_create_cq`.
///
/// # Safety
///
/// `channel` must be null or live.
pub unsafe fn create(
    context: Ref<Context>,
    size: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> Result<Ref<Cq>> {
    require(vector == 0, "the only completion vector is 0")?;
    // SAFETY: the caller's promise.
    let channel = unsafe { context.child(channel) }?;
    new(context, size, cq_context, channel, ibv_cq_ex::default())
}

/// A queue whose extended functions are those in `functions`.
pub fn new(
    context: Ref<Context>,
    size: c_int,
    cq_context: *mut c_void,
    channel: Option<Ref<Channel>>,
    functions: ibv_cq_ex,
) -> Result<Ref<Cq>> {
    let capacity = capacity(size)?;
    let share = context.process().completion_queues.take()?;
    let errors = Source::new(&context.events);
    let completions = channel.map(|channel| channel.new_source());
    let queue = CompletionQueue::new(capacity, observer(errors.clone(), completions.clone()))?;
    if let (Some(channel), Some(source)) = (channel, &completions) {
        channel.open_to_peers(&queue, source);
    }

    let public = ibv_cq {
        context: context.as_ptr(),
        channel: channel.map_or(std::ptr::null_mut(), Ref::as_ptr),
        cq_context,
        cqe: capacity as c_int,
        ..Default::default()
    };
    let state = Cq {
        queue,
        current: QueueLock::default(),
        errors,
        completions,
        _channel: channel.map(Ref::hold),
        _context: context.hold(),
        _share: share,
    };
    let cq = Ref::new(context.process(), ibv_cq_ex { _cq: public, ..functions }, state);

    cq.errors.attach::<ibv_cq>(cq.as_ptr());
    if let Some(completions) = &cq.completions {
        completions.attach::<ibv_cq>(cq.as_ptr());
    }
    Ok(cq)
}

/// Sends each of a queue's events to where the program waits for it.
fn observer(errors: Arc<Source>, completions: Option<Arc<Source>>) -> Arc<dyn Observer> {
    Arc::new(move |event| match (event, &completions) {
        (AsyncEvent::Completion, Some(completions)) => completions.notify(event),
        (AsyncEvent::Completion, None) => {}
        _ => errors.notify(event),
    })
}

/// `ibv_resize_cq`.
pub fn resize(cq: Ref<Cq>, size: c_int) -> Result<()> {
    let capacity = capacity(size)?;

    // An unreliable request that only waits for the engine's next turn would overrun a queue that had shrunk meanwhile.
    if cq.device().speaks_roce() {
        cq.device().settle();
    }

    cq.queue.resize(capacity)?;
    member!(cq, _cq.cqe).set(capacity as c_int);
    Ok(())
}

/// `ibv_destroy_cq`, which waits until its events are acknowledged.
///
/// # Safety
///
/// If this succeeds, the queue must not be used again.
pub unsafe fn destroy(cq: Ref<Cq>) -> Result<()> {
    cq.check_unused()?;
    let public: *mut ibv_cq = cq.as_ptr();

    // SAFETY: the queue is live until the last step, and then the caller's promise holds.
    unsafe {
        cq.errors.retire(acknowledgements!(public, async_events_completed));
        if let Some(completions) = &cq.completions {
            completions.retire(acknowledgements!(public, comp_events_completed));
        }
        cq.destroy()
    }
}

/// `ibv_poll_cq`.
///
/// # Safety
///
/// `out` must be null, or have room for `most` completions.
#[inline]
pub unsafe fn poll(cq: Ref<Cq>, most: c_int, mut out: *mut ibv_wc) -> Result<c_int> {
    if most <= 0 || out.is_null() {
        return require(most == 0, "no room for completions").map(|()| 0);
    }

    let count = cq.device().poll(&cq.queue, most as usize, |completion| {
        // SAFETY: the caller's promise, and there are no more than `most`.
        unsafe { out.write(describe(&completion)) };
        out = out.wrapping_add(1);
    });
    Ok(count as c_int)
}

/// RoCE has no service level, and mlx5 reports a datagram's kind of network header in its place.
/// UCX up to 1.18 relies on that with any device, and drops an IPv4 datagram that lacks this value.
const SL_OF_IPV4: u8 = 2;

/// A completion as C has it.
#[inline]
pub(super) fn describe(completion: &Cqe) -> ibv_wc {
    let (wc_flags, imm_data) = match completion.extra {
        Extra::None => (0, 0),
        Extra::Immediate(data) => (IBV_WC_WITH_IMM, u32::from_ne_bytes(data)),
        Extra::Invalidate(stag) => (IBV_WC_WITH_INV, stag.0),
    };
    let header_flag = if completion.source == Qpn::NONE { 0 } else { IBV_WC_GRH };

    ibv_wc {
        wr_id: completion.id,
        status: completion.status as u32,
        opcode: completion.wc_opcode as u32,
        byte_len: completion.len,
        qp_num: completion.qpn.0,
        src_qp: completion.source.0,
        sl: if completion.is_ipv4 { SL_OF_IPV4 } else { 0 },
        imm_data,
        wc_flags: wc_flags | header_flag,
        ..Default::default()
    }
}

/// `ibv_req_notify_cq`.
pub fn arm(cq: Ref<Cq>, solicited_only: c_int) -> Result<()> {
    cq.queue.arm(solicited_only != 0);
    if cq.device().speaks_roce() {
        cq.queue.notify_if_missed(solicited_only != 0);
    }

    // The program may now wait in `poll`, where we cannot see it.
    if cq.queue.waker.get().is_some() {
        cq.device().expect_sleep();
    } else {
        cq.device().hand_off();
    }
    Ok(())
}
