//! Whether frames get through: a NIC's carrier, a kernel interface's, or a memif peer's presence.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use dpdk_sys::*;
use weft_link::dpdk::{Device, KernelInterface};
use weft_link::{Instant, LinkEvent};

use crate::quirks::Quirks;

/// Asking may mean a call to the firmware.
const INTERVAL: Duration = Duration::from_millis(100);
/// How long a NIC may negotiate before its port is reported down.
const NEGOTIATION: Duration = Duration::from_secs(10);
const REDIAL_MICROS: u64 = 20_000;

pub struct Carrier {
    port: u16,
    has_peer: bool,
    interface: Option<KernelInterface>,
    /// `None` until it is known.
    is_up: Option<bool>,
    started: Option<Instant>,
    next_look: Instant,
    pub drops: u64,
}

impl Carrier {
    pub fn new(port: u16, device: &Device, quirks: &Quirks) -> Self {
        let interface = device.interface().and_then(KernelInterface::open);
        Self { port, has_peer: quirks.has_peer, interface, is_up: None, started: None, next_look: Instant(0), drops: 0 }
    }

    pub fn is_down(&self) -> bool {
        self.is_up == Some(false)
    }

    /// `epoch` is the one in which the queue may run bursts.
    pub fn poll(&mut self, now: Instant, epoch: &mut u32) -> Option<LinkEvent> {
        if self.has_peer {
            return self.poll_peer(epoch);
        }
        if now < self.next_look {
            return None;
        }
        self.next_look = now + INTERVAL;
        // SAFETY: the port has started.
        let (port_is_up, drops) = unsafe { (weft_port_is_up(self.port), weft_port_drops(self.port)) };
        let is_up = self.interface.as_ref().map_or(port_is_up, KernelInterface::has_carrier);
        self.drops = drops;
        let is_negotiating = self.is_up.is_none() && !is_up && now - *self.started.get_or_insert(now) < NEGOTIATION;
        (!is_negotiating && self.is_up.replace(is_up) != Some(is_up)).then_some(if is_up {
            LinkEvent::Up
        } else {
            LinkEvent::Down
        })
    }

    /// A missing peer is no lost carrier: perftest quits on a port that is down.
    fn poll_peer(&mut self, epoch: &mut u32) -> Option<LinkEvent> {
        // SAFETY: both only read. The epoch comes first, so that a peer that goes in between makes it stale.
        let (current, is_up) = unsafe { (weft_epoch(), self.is_up.is_some() || weft_port_is_up(self.port)) };
        match self.is_up {
            Some(_) if current != *epoch => self.is_up.take().map(|_| LinkEvent::Reset),
            None if is_up => {
                (self.is_up, *epoch) = (Some(true), current);
                Some(LinkEvent::Up)
            }
            _ => None,
        }
    }
}

/// A memif client dials only as it starts, so it is restarted until it has a server, and whenever that has gone. This
/// happens on the EAL's interrupt thread, which also runs the driver's side of the handshake.
pub fn keep_dialling(port: u16) {
    /// The epoch in which the last call got through.
    static CONNECTED_IN: AtomicU64 = AtomicU64::new(u64::MAX);

    unsafe extern "C" fn dial(argument: *mut c_void) {
        let port = argument.addr() as u16;
        // SAFETY: the port is configured. Stopping it waits for any burst.
        unsafe {
            let connected_in = CONNECTED_IN.load(Ordering::Relaxed);
            if connected_in != weft_epoch().into() {
                if connected_in != u64::MAX {
                    rte_eth_dev_stop(port);
                }
                let got_through = rte_eth_dev_start(port) == 0;
                CONNECTED_IN.store(if got_through { weft_epoch().into() } else { u64::MAX }, Ordering::Relaxed);
            }
            rte_eal_alarm_set(REDIAL_MICROS, Some(dial), argument);
        }
    }
    // SAFETY: the argument is only a number.
    unsafe { rte_eal_alarm_set(1, Some(dial), std::ptr::without_provenance_mut(port.into())) };
}
