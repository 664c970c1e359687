//! Events from the engines to the program: where each object's go, and the wait for their acknowledgement.

use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use weft_engine::PortEvent;
use weft_os::shm::Waker;
use weft_verbs::{AsyncEvent, Observer};
use weft_verbs_abi::*;

use crate::direct_wake::OpenChannels;
use crate::events::{Event, EventQueue};
use crate::lock;

/// A context's asynchronous events, or a completion channel's events.
pub type Queue = Arc<EventQueue<Notification>>;

/// An event that the program has not read.
pub struct Notification {
    kind: u32,
    /// `None` for the port.
    source: Option<Arc<Source>>,
}

impl Notification {
    /// The object that it is about, or the port's number.
    fn element(&self) -> *mut c_void {
        match &self.source {
            Some(source) => source.object.load(Ordering::Acquire),
            None => std::ptr::without_provenance_mut(1),
        }
    }

    /// Counts it as one that the program must acknowledge.
    pub fn deliver(self) -> ibv_async_event {
        if let Some(source) = &self.source {
            source.delivered.fetch_add(1, Ordering::Relaxed);
            source.count_as_read(1);
        }
        ibv_async_event { element: self.element(), event_type: self.kind }
    }
}

impl Event for Notification {
    /// As the kernel writes it, which the system's libibverbs expects of the plug-in.
    fn token(&self) -> [u8; 16] {
        let mut token = [0; 16];
        token[..8].copy_from_slice(&(self.element() as u64).to_ne_bytes());
        token[8..12].copy_from_slice(&self.kind.to_ne_bytes());
        token
    }

    fn is_withdrawn(&self) -> bool {
        self.source.as_ref().is_some_and(|source| source.is_retired.load(Ordering::Relaxed))
    }
}

/// One object's events on one queue.
pub struct Source {
    /// Itself, for each event to hold, since [`Observer::notify`] has only `&self`.
    this: Weak<Source>,
    queue: Queue,
    object: AtomicPtr<c_void>,
    /// How many were raised, and how many of those the program has read. Both wrap.
    raised: AtomicU32,
    delivered: AtomicU32,
    is_retired: AtomicBool,
    /// For a completion queue whose program its peers can wake.
    direct_wake: Option<DirectWake>,
}

/// What a completion queue needs so that peers can wake its program.
pub struct DirectWake {
    pub waker: Arc<Waker>,
    pub open_channels: Arc<OpenChannels>,
}

impl Source {
    /// A source for an object that is yet to be made.
    pub fn new(queue: &Queue) -> Arc<Self> {
        Self::with_direct_wake(queue, None)
    }

    /// The same for a completion queue's events on its channel.
    pub fn with_direct_wake(queue: &Queue, direct_wake: Option<DirectWake>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            queue: queue.clone(),
            object: AtomicPtr::default(),
            raised: AtomicU32::new(0),
            delivered: AtomicU32::new(0),
            is_retired: AtomicBool::new(false),
            direct_wake,
        })
    }

    /// Tells it the pointer that its events carry.
    pub fn attach<C>(&self, object: *mut C) {
        self.object.store(object.cast(), Ordering::Release);
    }

    fn count_as_read(&self, count: u32) {
        if let Some(wake) = &self.direct_wake {
            wake.open_channels.remove_events(count);
        }
    }

    /// Shows peers whether the completion queue is armed, if they can wake its program.
    pub fn waker(&self) -> Option<&Arc<Waker>> {
        self.direct_wake.as_ref().map(|wake| &wake.waker)
    }

    /// Returns whether a peer has claimed the next event.
    fn disarm(&self) -> bool {
        self.waker().is_some_and(|waker| waker.disarm())
    }

    /// Withdraws the events that nobody has read, and waits until the others are acknowledged, as libibverbs does.
    ///
    /// # Safety
    ///
    /// The members must be those of a live object.
    pub unsafe fn retire(self: &Arc<Self>, Acknowledgements { mutex, changed, count }: Acknowledgements) {
        if self.disarm() {
            self.queue.cancel_claim();
        }
        self.queue.withdraw(|| {
            self.is_retired.store(true, Ordering::Relaxed);
            let unread = self.raised.load(Ordering::Relaxed).wrapping_sub(self.delivered.load(Ordering::Relaxed));
            self.count_as_read(unread);
            unread as usize
        });
        let delivered = self.delivered.load(Ordering::Relaxed);
        // SAFETY: the caller's promise, and the mutex guards the count.
        unsafe {
            libc::pthread_mutex_lock(mutex);
            // fio acknowledges more than it got.
            while (delivered.wrapping_sub(count.read()) as i32) > 0 {
                libc::pthread_cond_wait(changed, mutex);
            }
            libc::pthread_mutex_unlock(mutex);
        }
    }
}

impl Observer for Source {
    /// Queues an event. On a completion channel the kind is never read.
    fn notify(&self, event: AsyncEvent) {
        if !matches!(event, AsyncEvent::Completion) && weft_verbs::is_exiting() {
            return;
        }

        let kind = match event {
            AsyncEvent::Completion | AsyncEvent::Overrun => IBV_EVENT_CQ_ERR,
            AsyncEvent::Limit => IBV_EVENT_SRQ_LIMIT_REACHED,
            AsyncEvent::AccessError => IBV_EVENT_QP_ACCESS_ERR,
            AsyncEvent::RequestError => IBV_EVENT_QP_REQ_ERR,
            AsyncEvent::Fatal => IBV_EVENT_QP_FATAL,
            AsyncEvent::LastReceive => IBV_EVENT_QP_LAST_WQE_REACHED,
            AsyncEvent::Established => IBV_EVENT_COMM_EST,
            AsyncEvent::Drained => IBV_EVENT_SQ_DRAINED,
        };
        self.raised.fetch_add(1, Ordering::Relaxed);

        let notification = Notification { kind, source: self.this.upgrade() };
        let Some(DirectWake { waker, open_channels }) = &self.direct_wake else { return self.queue.push(notification) };

        open_channels.add_event();
        if !waker.disarm() {
            self.queue.push(notification);
        } else if self.queue.push_claimed(notification) {
            open_channels.check_later(Arc::downgrade(&self.queue) as _);
        }
    }
}

/// The members of an object in which libibverbs' `ibv_ack_*` functions count.
pub struct Acknowledgements {
    /// Guards the count.
    pub mutex: *mut libc::pthread_mutex_t,
    /// Is signalled when the count grows.
    pub changed: *mut libc::pthread_cond_t,
    /// How many events the program has acknowledged.
    pub count: *const u32,
}

/// `acknowledgements!(POINTER, COUNT)` finds the [`Acknowledgements`] of a live C object, inside an `unsafe` block.
macro_rules! acknowledgements {
    ($object:expr, $count:ident) => {
        $crate::notifications::Acknowledgements {
            mutex: &raw mut (*$object).mutex,
            changed: &raw mut (*$object).cond,
            count: &raw const (*$object).$count,
        }
    };
}

pub(crate) use acknowledgements;

/// Every open context hears of the port.
#[derive(Default)]
pub struct PortWatchers {
    queues: Mutex<Vec<Weak<EventQueue<Notification>>>>,
    was_last_event_fatal: AtomicBool,
}

impl PortWatchers {
    /// Adds a context's queue, for as long as that lives.
    pub fn add(&self, queue: &Queue) {
        let mut queues = lock(&self.queues);
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Arc::downgrade(queue));
    }

    /// Whether the device had failed when it last said anything of the port.
    pub fn was_last_event_fatal(&self) -> bool {
        self.was_last_event_fatal.load(Ordering::Acquire)
    }

    /// Gives each context the asynchronous event for a change of the port.
    pub fn tell(&self, event: PortEvent) {
        self.was_last_event_fatal.store(event == PortEvent::Failed, Ordering::Release);

        let kind = match event {
            PortEvent::Up => IBV_EVENT_PORT_ACTIVE,
            PortEvent::Down => IBV_EVENT_PORT_ERR,
            PortEvent::Failed => IBV_EVENT_DEVICE_FATAL,
        };
        for queue in lock(&self.queues).iter().filter_map(Weak::upgrade) {
            // A flapping link must not fill the queue of a program that never reads it.
            queue.extract(|earlier| earlier.kind == kind);
            queue.push(Notification { kind, source: None });
        }
    }
}
