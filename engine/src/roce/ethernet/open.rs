//! From a port to a carrier for each engine.

use weft_link::steering::Port;
use weft_link::{Medium, OpenError};
use weft_wire::roce::Version;

use super::network::Network;
use crate::carrier::{self, Carriers, Cx};
use crate::frames::links;
use crate::roce::carrier::Roce;
use crate::roce::stack::Stack;

/// On a ring to another process, more than this would only wait there, and push the data out of the caches.
const RING_WINDOW: u32 = 256 << 10;

/// Spreads a port over as many engines as there are contexts.
pub(crate) fn open(
    mut port: Port,
    contexts: Vec<Cx>,
    version: Version,
    is_negotiating: bool,
) -> Result<Carriers, OpenError> {
    let settings = contexts[0].settings.clone();
    let is_ring = port.links[0].medium() == Medium::Ring;
    let send_window = if is_ring { settings.snd_window.min(RING_WINDOW) } else { settings.snd_window };

    // Two of our own queue pairs may be on different engines, so what comes back is steered like any other frame.
    port.links = port.links.into_iter().map(links::with_loopback).collect();
    let (queues, rss) = port.spread(contexts.len());
    let interface = links::interface_of(queues[0].info(), &settings);

    let mut carriers = Vec::new();
    for (queue, mut cx) in queues.into_iter().zip(contexts) {
        let mut link = links::with_capture(queue, &settings)?;
        let network = Network::new(link.as_mut(), version, &settings, is_negotiating, cx.random.handle());
        let mut stack = Stack::new(cx, network, send_window);
        stack.qp1.lacks_carrier = is_negotiating;
        carriers.push(Roce::boxed(link, stack));
    }
    Ok((carriers, carrier::Network { rss, mtu: interface.mtu, interface: Some(interface) }))
}
