//! The steps that give an id its addresses: bind and listen, or resolve.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use libc::sockaddr;
use weft_config::LinkSpec;
use weft_engine::{BindOptions, Device};
use weft_verbs_abi::*;

use super::id::{Id, Phase, State, wrong_phase};
use super::queue::Report;
use super::{address, kernel, steps};
use crate::handle::Ref;
use crate::{Error, Result, lock, require};

/// `rdma_bind_addr`.
///
/// # Safety
///
/// `local` must be null or an address.
pub unsafe fn bind(id: Ref<Id>, local: *mut sockaddr) -> Result<()> {
    // SAFETY: the caller's promise.
    let local = unsafe { address::read(local) }?;
    let state = &mut *lock(&id.state);
    if !state.is_fresh() {
        return Err(wrong_phase());
    }
    check_source_scope(id.device(), local)?;
    bind_to(id, state, local, None)
}

/// `rdma_listen`. An id that is not bound gets the IPv4 wildcard and any port.
pub fn listen(id: Ref<Id>, backlog: c_int) -> Result<()> {
    let state = &mut *lock(&id.state);
    if state.phase != Phase::Idle {
        return Err(wrong_phase());
    }
    if state.binding.is_none() {
        bind_to(id, state, (Ipv4Addr::UNSPECIFIED, 0).into(), None)?;
    }

    steps::listen(id, state, backlog.max(0) as usize)?;
    state.phase = Phase::Listening;
    Ok(())
}

/// `rdma_resolve_addr`. The neighbour is looked for only when connecting, so this answers at once.
///
/// # Safety
///
/// Each address must be null or valid.
pub unsafe fn resolve_address(
    id: Ref<Id>,
    source: *mut sockaddr,
    destination: *mut sockaddr,
    _: c_int,
) -> Result<Ref<Id>> {
    // SAFETY: the caller's promise.
    let destination = unsafe { address::read(destination) }?;
    // SAFETY: as above.
    let source = if source.is_null() { None } else { Some(unsafe { address::read(source) }?) };

    let state = &mut *lock(&id.state);
    if state.phase != Phase::Idle {
        return Err(wrong_phase());
    }

    // An id that is bound keeps its address.
    let source = if state.binding.is_some() { id.local(state) } else { source };
    if let Some(source) = source {
        require(source.is_ipv4() == destination.is_ipv4(), "the source and the destination differ in family")?;
        check_source_scope(id.device(), source)?;
    }

    if has_wrong_scope(id.device(), destination) {
        tracing::error!("{destination} is not on the interface that its scope names; see `ip -6 address`");
        return Ok(report_unresolved(id, state, destination, libc::ENODEV));
    }

    match resolve_ends(id, state, source, destination) {
        // The address that was chosen has left the host before it could be bound. The device knows that now.
        Err(Error(libc::EADDRNOTAVAIL)) if source.is_none_or(|source| source.ip().is_unspecified()) => {
            resolve_ends(id, state, source, destination)
        }
        resolved => resolved,
    }
}

/// Gives an id its two ends, and posts the event that says whether it has them.
fn resolve_ends(
    id: Ref<Id>,
    state: &mut State,
    source: Option<SocketAddr>,
    destination: SocketAddr,
) -> Result<Ref<Id>> {
    let (local, remote) = match find_ends(id.device(), source, destination) {
        Err(Error(errno @ libc::ENETUNREACH)) => return Ok(report_unresolved(id, state, destination, errno)),
        ends => ends?,
    };

    adopt_ends(id, state, local, remote)?;
    id.post(Report::Local(RDMA_CM_EVENT_ADDR_RESOLVED, 0));
    Ok(id)
}

fn report_unresolved(id: Ref<Id>, state: &mut State, destination: SocketAddr, errno: c_int) -> Ref<Id> {
    id.show_remote(state, destination);
    id.post(Report::Local(RDMA_CM_EVENT_ADDR_ERROR, -errno));
    id
}

/// `rdma_resolve_route`, which asks nobody and so answers at once.
pub fn resolve_route(id: Ref<Id>, _timeout: c_int) -> Result<Ref<Id>> {
    let mut state = lock(&id.state);
    let Phase::AddressResolved(ip, port) = state.phase else { return Err(wrong_phase()) };
    steps::find_path(id, &mut state, SocketAddr::new(ip, port))?;
    state.phase = Phase::RouteResolved(ip, port);
    id.post(Report::Local(RDMA_CM_EVENT_ROUTE_RESOLVED, 0));
    Ok(id)
}

/// `local` is in the program's form, and `toward` in the device's.
fn bind_to(id: Ref<Id>, state: &mut State, local: SocketAddr, toward: Option<SocketAddr>) -> Result<()> {
    let named = address::plain(local);
    let own = SocketAddr::new(substitute_loopback(id.device(), named.ip())?, named.port());
    if named.ip() == Ipv6Addr::UNSPECIFIED && state.afonly.is_none() {
        state.afonly = Some(kernel::bindv6only());
    }

    let options = BindOptions { toward, host_only: own != named, ..state.bind_options() };
    let binding = id.device().bind(own, options)?;

    let mut bound = local;
    bound.set_port(binding.address().port());
    // libfabric binds any port on the loopback to see whether that has a device, and if so gives that address to its peers.
    let is_libfabrics_trial = named.ip().is_loopback() && named.port() == 0 && toward.is_none();
    let is_on_kernel_link = id.device().settings().link == LinkSpec::Kernel;
    let lacks_device = named.ip().is_unspecified() || is_libfabrics_trial && is_on_kernel_link;
    if let Err(error) = id.show_bound(state, bound, !lacks_device) {
        id.device().unbind(binding);
        return Err(error);
    }
    state.binding = Some(binding);
    Ok(())
}

/// Both ends of the connection to come, in the program's form. The local port is 0 unless `source` has one.
fn find_ends(device: &Device, source: Option<SocketAddr>, destination: SocketAddr) -> Result<(SocketAddr, SocketAddr)> {
    let named_source = source.map(|source| source.ip().to_canonical()).filter(|ip| !ip.is_unspecified());
    let source_ip = named_source.map(|ip| substitute_loopback(device, ip)).transpose()?;

    // A wildcard destination means this host.
    let remote_ip = match destination.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => source_ip.unwrap_or(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => source_ip.unwrap_or(Ipv6Addr::LOCALHOST.into()),
        ip => ip,
    };
    let remote_ip = substitute_loopback(device, remote_ip)?;
    let local_ip = steps::find_source(device, source_ip, remote_ip)?;

    let local = SocketAddr::new(local_ip, source.map_or(0, |source| source.port()));
    let remote = SocketAddr::new(remote_ip, destination.port());
    let model = source.filter(|&source| address::scope_id(source) != 0).unwrap_or(destination);
    Ok((address::in_form_of(model, local), address::in_form_of(model, remote)))
}

/// Gives an id the ends that [`find_ends`] chose, and a port if it has none.
fn adopt_ends(id: Ref<Id>, state: &mut State, local: SocketAddr, remote: SocketAddr) -> Result<()> {
    let peer = address::plain(remote);
    if state.binding.is_some() {
        id.show_local(state, local)?;
    } else {
        bind_to(id, state, local, Some(peer))?;
    }
    id.show_remote(state, remote);
    state.phase = Phase::AddressResolved(peer.ip(), peer.port());
    Ok(())
}

/// Linux takes a loopback address whatever the RDMA device. On a link that lacks it, the device's first address of
/// that family stands in. Any other address stands for itself.
fn substitute_loopback(device: &Device, ip: IpAddr) -> Result<IpAddr> {
    if !ip.is_loopback() || device.owns(ip) {
        return Ok(ip);
    }
    let first = device.addresses()?.iter().map(|net| net.addr()).find(|own| own.is_ipv4() == ip.is_ipv4());
    Ok(first.unwrap_or(ip))
}

/// A link-local source must name its interface, where the device has the kernel's interfaces.
fn check_source_scope(device: &Device, source: SocketAddr) -> Result<()> {
    if needs_scope(device, source) {
        require(address::scope_id(source) != 0, "a link-local address needs a scope, as in fe80::1%eth0")?;
    }
    if has_wrong_scope(device, source) { Err(Error(libc::ENODEV)) } else { Ok(()) }
}

/// A DPDK port or a switch is a single interface, which the kernel may not know and so cannot name.
fn needs_scope(device: &Device, end: SocketAddr) -> bool {
    address::is_link_local(end) && device.has_host_addresses()
}

/// Whether it is one of the host's link-local addresses, with the scope of an interface that does not have it.
fn has_wrong_scope(device: &Device, end: SocketAddr) -> bool {
    let scope_id = address::scope_id(end);
    if scope_id == 0 || !needs_scope(device, end) {
        return false;
    }
    let interfaces = kernel::interfaces_with(end.ip());
    !interfaces.is_empty() && !interfaces.contains(&scope_id)
}
