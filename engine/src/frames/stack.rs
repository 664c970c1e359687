//! The state of one engine's protocols, by job. The other files of this folder are what is done with it.

use weft_config::Settings;
use weft_link::{Link, LinkInfo, Outbox, Sharing};
use weft_net::{Interface, Neighbours};
use weft_os::Instant;

use super::links::interface_of;
use super::port_mapper::PortMapper;
use super::scheduler::Scheduler;
use super::session::{Marks, Sessions};
use super::socket::TcpSocket;
use super::statistics::Statistics;
use crate::carrier::Cx;
use crate::iwarp::{self, FollowUp, Handler};
use crate::timer_queue::TimerQueue;

/// Everything but the link.
pub(super) struct Stack {
    pub cx: Cx,
    /// What all TCP connections share, with the time and the way out for frames.
    pub tcp: weft_tcp::Context,
    pub network: LinkNetwork,
    pub sessions: Sessions,
    /// What all iWARP connections share.
    pub iwarp: iwarp::Shared,
    pub scheduler: Scheduler,
    pub timers: TimerQueue,
    pub statistics: Statistics,
    pub port_mapper: PortMapper,
}

/// The addresses, routes and neighbours on one link.
pub(super) struct LinkNetwork {
    pub interface: Interface,
    pub neighbours: Neighbours,
    pub sharing: Sharing,
    pub carrier: CarrierState,
}

/// Whether frames get through, as far as the link has said.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CarrierState {
    Present,
    /// The link is negotiating, or down.
    Absent,
    /// A connect has failed for that, and the user has been told.
    Reported,
}

impl Stack {
    pub fn new(cx: Cx, link: &mut dyn Link, port_mapper: PortMapper) -> Self {
        let outbox = Outbox::new(link);
        let config = tcp_config(&cx.settings, link.info());

        Self {
            tcp: weft_tcp::Context::new(config, outbox, Instant(0)),
            network: LinkNetwork::new(link.info(), &cx.settings),
            sessions: Sessions::default(),
            iwarp: iwarp::Shared::new(&cx.settings),
            scheduler: Scheduler::default(),
            timers: TimerQueue::default(),
            statistics: Statistics { is_published: cx.stats.is_some(), ..Statistics::default() },
            port_mapper,
            cx,
        }
    }

    /// The time of the current turn.
    #[inline]
    pub fn now(&self) -> Instant {
        self.tcp.net.now
    }

    /// Puts a session on the list that the next `transmit` serves.
    #[inline]
    pub fn schedule(&mut self, index: usize) {
        let Some(session) = self.sessions.get_mut(index) else { return };
        session.marks -= Marks::STEADY;
        if session.mark(Marks::READY) {
            self.scheduler.ready.push_back(index);
        }
    }

    /// Schedules a session after work was posted to its queue pair.
    #[inline]
    pub fn note_work(&mut self, index: usize) {
        if let Some(session) = self.sessions.get_mut(index) {
            session.iwarp.has_work = true;
            self.schedule(index);
        }
    }

    /// Lets `act` work on a session's iWARP connection, and then does what that asks for.
    #[inline(always)]
    pub fn with_iwarp<R>(&mut self, index: usize, act: impl FnOnce(&mut Handler<TcpSocket>) -> R) -> R {
        let session = &mut self.sessions[index];
        let socket = TcpSocket {
            connection: &mut session.tcp,
            cx: &mut self.tcp,
            interface: &self.network.interface,
            sends_runs: self.cx.fast_paths.runs,
        };

        let mut handler = Handler::new(&mut session.iwarp, socket, &mut self.iwarp, &self.cx);
        let result = act(&mut handler);
        let follow_up = handler.finish();
        if follow_up != FollowUp::default() {
            self.follow_up(index, follow_up);
        }
        result
    }

    #[inline(never)]
    fn follow_up(&mut self, index: usize, FollowUp { serve, reconnect, check_memory, has_connected }: FollowUp) {
        if serve {
            self.schedule(index);
        }
        if reconnect {
            self.reconnect(index);
        }
        if check_memory {
            self.adjust_windows();
        }
        if has_connected {
            self.shed_dial(index);
        }
    }

    /// Whether a session or a frame waits to be sent, or the outbox waits for buffers.
    #[inline]
    pub fn has_output(&self) -> bool {
        let outbox = &self.tcp.net.outbox;
        self.scheduler.has_sessions() || outbox.waiting() > 0 || !outbox.has_spare()
    }

    /// Forgets a session.
    pub fn remove(&mut self, index: usize) {
        self.end_dial(index);
        let session = self.sessions.remove(index);
        self.timers.cancel(session.timer, index);
        self.iwarp.listeners.remove_half_open(session.iwarp.id);
        if let Some(stats) = &self.cx.stats {
            stats.erase(index);
        }
    }
}

impl LinkNetwork {
    fn new(link: &LinkInfo, settings: &Settings) -> Self {
        let interface = interface_of(link, settings);
        Self { interface, neighbours: Neighbours::default(), sharing: link.sharing, carrier: CarrierState::Present }
    }
}

fn tcp_config(settings: &Settings, link: &LinkInfo) -> weft_tcp::Config {
    weft_tcp::Config {
        rcv_window: settings.rcv_window,
        snd_window: settings.snd_window,
        window_scaling: settings.window_scaling,
        timestamps: settings.timestamps,
        sack: settings.sack,
        ecn: settings.ecn,
        delayed_ack: settings.delayed_ack,
        connect_timeout: settings.connect_timeout,
        retry_timeout: settings.retry_timeout,
        keepalive: settings.keepalive,
        keepalive_interval: settings.keepalive_interval,
        keepalive_probes: settings.keepalive_probes,
        fin_retries: settings.fin_retries,
        ttl: settings.ttl,
        offload: (link.checksums_ipv4, link.checksums_ipv6),
    }
}
