//! An open device.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex};

use weft_verbs::{Qpn, Stag};
use weft_verbs_abi::*;

use super::device::Child;
use super::stock_context;
use crate::boundary::Argument;
use crate::events::EventQueue;
use crate::handle::{Handle, Is, Ref, object};
use crate::notifications::{Notification, Queue};
use crate::process::{LinkHold, Process};
use crate::ready_fd::Step;
use crate::{Result, lock, require};

/// What lies behind an `ibv_context`.
pub struct Context {
    /// Its asynchronous events.
    pub(super) events: Queue,
    /// What the engines know of, and must forget if the program closes the device without destroying it.
    ///
    /// These are trees because rdma_cm's context is never freed. A hash table points only into the middle of its
    /// memory, which valgrind reports as possibly lost.
    pub(super) qps: Mutex<BTreeMap<u32, (Arc<weft_engine::Qp>, LinkHold)>>,
    /// The keys of its regions and windows, for the same purpose.
    pub(super) keys: Mutex<BTreeSet<u32>>,
    /// Which of its queue pairs are attached to which multicast groups.
    pub(super) attachments: Mutex<BTreeSet<(Qpn, Ipv6Addr)>>,
    /// Keeps the link running until the context is closed.
    pub(super) hold: Mutex<Option<LinkHold>>,
}

object!(Context: ibv_context);

impl Context {
    /// The part of opening that can fail.
    pub fn prepare() -> Result<(&'static Process, Self)> {
        let process = Process::current()?;
        process.device.addresses()?;
        let context = Self {
            events: EventQueue::new()?,
            qps: Mutex::default(),
            keys: Mutex::default(),
            attachments: Mutex::default(),
            hold: Mutex::new(Some(process.hold_link())),
        };
        Ok((process, context))
    }
}

/// `ibv_close_device`. As in Linux, whatever the program has not destroyed stops working, and only its memory is left.
///
/// # Safety
///
/// The context must not be used again, except by objects that hold it.
pub unsafe fn close(context: Ref<Context>) -> Result<()> {
    let device = context.device();
    let qps = std::mem::take(&mut *lock(&context.qps));
    for (qp, _hold) in qps.into_values() {
        device.destroy_qp(&qp);
    }

    // Twice, because a region cannot be removed before the windows onto it.
    for _ in 0..2 {
        lock(&context.keys).retain(|&key| device.remove_key(Stag(key)).is_err());
    }
    context.events.close();

    // If this is the last hold, the link stops, and nothing is left to wait for.
    lock(&context.hold).take();
    device.settle();

    if context.check_unused().is_ok() {
        let raw: *mut ibv_context = context.as_ptr();
        // SAFETY: `open::install` put it there, and nothing refers to it any more.
        unsafe {
            let memory = stock_context::start_of(raw);
            raw.cast::<Handle<Context>>().drop_in_place();
            libc::free(memory);
        }
    }
    Ok(())
}

/// `ibv_get_async_event`.
pub fn next_event(context: Ref<Context>, out: &mut ibv_async_event) -> Result<Step> {
    let Some(event) = context.take_event() else { return Ok(context.events.wait(context.device())) };
    *out = event;
    Ok(Step::Done)
}

impl Ref<Context> {
    /// The oldest asynchronous event, which the program must then acknowledge.
    pub fn take_event(self) -> Option<ibv_async_event> {
        self.events.take(Notification::deliver)
    }

    /// An object that a structure or a later argument names. One of another context gives `EINVAL`.
    ///
    /// # Safety
    ///
    /// `raw` must be null, or a live object of any device.
    pub unsafe fn child<T: Is<C>, C: Child<Parent = ibv_context>>(self, raw: *mut C) -> Result<Option<Ref<T>>> {
        // SAFETY: the caller's promise, and an object of this context is weft's.
        unsafe {
            let is_ours = raw.is_null() || raw.cast::<*mut ibv_context>().read() == self.as_ptr();
            require(is_ours, "an object of another context")?;
            Option::from_c(raw)
        }
    }
}
