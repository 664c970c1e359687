//! The steps to a connection: bind and listen, or resolve and connect; then accept or reject, and disconnect.

use std::net::{Ipv4Addr, SocketAddr};

use libc::sockaddr;
use weft_engine::{BindOptions, Depths, Greeting, Offer};
use weft_rdmap::Qpn;
use weft_verbs_abi::*;

use super::address;
use super::channel::News;
use super::id::{Id, Phase, State};
use crate::boundary::{array, present};
use crate::handle::Ref;
use crate::verbs::qp::{self, Qp};
use crate::{Error, Result, lock, require};

fn out_of_turn() -> Error {
    Error::invalid("the id is not in a state for that")
}

fn bind_to(id: Ref<Id>, state: &mut State, address: SocketAddr, toward: Option<SocketAddr>) -> Result<()> {
    let binding = state.binding.insert(id.device().bind(address, BindOptions { toward, ..state.options })?);
    id.set_addresses(binding.address(), None)
}

pub fn bind(id: Ref<Id>, address: *mut sockaddr) -> Result<()> {
    let (address, mut state) = (present(address::read(address)?)?, lock(&id.state));
    if state.phase == Phase::Idle && state.binding.is_none() {
        bind_to(id, &mut state, address, None)
    } else {
        Err(out_of_turn())
    }
}

pub fn listen(id: Ref<Id>, backlog: c_int) -> Result<()> {
    let state = &mut *lock(&id.state);
    if !matches!(state.phase, Phase::Idle | Phase::Listening) {
        return Err(out_of_turn());
    }
    if state.binding.is_none() {
        bind_to(id, state, (Ipv4Addr::UNSPECIFIED, 0).into(), None)?;
    }
    let (binding, backlog) = (present(state.binding.as_mut())?, backlog.max(0) as usize);
    id.device().listen(binding, backlog, state.tos, id.inbox.observer(id))?;
    state.phase = Phase::Listening;
    Ok(())
}

/// The neighbour is looked for only when connecting, so this answers at once.
pub fn resolve_address(id: Ref<Id>, source: *mut sockaddr, destination: *mut sockaddr, _: c_int) -> Result<Ref<Id>> {
    let (source, mut remote) = (address::read(source)?, present(address::read(destination)?)?);
    let state = &mut *lock(&id.state);
    if state.phase != Phase::Idle {
        return Err(out_of_turn());
    }
    let source = state.binding.as_ref().map(|binding| binding.address()).or(source);
    let chosen = source.map(|source| source.ip()).filter(|ip| !ip.is_unspecified());
    if remote.ip().is_unspecified() {
        remote.set_ip(chosen.map_or_else(|| id.own_address(remote.ip()), Ok)?);
    }
    let news = match id.device().route(chosen, remote.ip()) {
        Ok(ip) => {
            if state.binding.is_none() {
                bind_to(id, state, SocketAddr::new(ip, source.map_or(0, |source| source.port())), Some(remote))?;
            }
            let port = present(state.binding.as_ref())?.address().port();
            id.set_addresses(SocketAddr::new(ip, port), Some(remote))?;
            state.phase = Phase::AddressResolved(remote);
            News::Local(RDMA_CM_EVENT_ADDR_RESOLVED, 0)
        }
        Err(Error(errno @ libc::ENETUNREACH)) => News::Local(RDMA_CM_EVENT_ADDR_ERROR, -errno),
        Err(error) => return Err(error),
    };
    id.inbox.post(id, news);
    Ok(id)
}

pub fn resolve_route(id: Ref<Id>, _timeout: c_int) -> Result<Ref<Id>> {
    let mut state = lock(&id.state);
    let Phase::AddressResolved(remote) = state.phase else { return Err(out_of_turn()) };
    state.phase = Phase::RouteResolved(remote);
    id.inbox.post(id, News::Local(RDMA_CM_EVENT_ROUTE_RESOLVED, 0));
    Ok(id)
}

fn own_qp(id: Ref<Id>) -> Result<Option<Ref<Qp>>> {
    id.context()?.member(id.public(|public| public.qp))
}

/// `most` stands in for depths that the program leaves open.
fn offer(id: Ref<Id>, state: &State, given: Option<&rdma_conn_param>, most: Depths) -> Result<Offer> {
    let open = rdma_conn_param {
        responder_resources: RDMA_MAX_RESP_RES,
        initiator_depth: RDMA_MAX_INIT_DEPTH,
        rnr_retry_count: 7,
        ..Default::default()
    };
    let (given, qp) = (given.unwrap_or(&open), own_qp(id)?);
    if let Some((qp, timeout)) = qp.zip(state.ack_timeout) {
        qp::modify(qp, &ibv_qp_attr { timeout, ..Default::default() }, IBV_QP_TIMEOUT)?;
    }
    let depth = |asked: u8, most| if asked == u8::MAX { most } else { asked.into() };
    let depths =
        Depths { ird: depth(given.responder_resources, most.ird), ord: depth(given.initiator_depth, most.ord) };
    Ok(Offer {
        qpn: qp.map_or(Qpn(given.qp_num), |qp| qp.number()),
        greeting: Greeting { depths, private_data: private_data(given.private_data, given.private_data_len)? },
        rnr_retry: given.rnr_retry_count.min(7),
    })
}

fn private_data(start: *const c_void, len: u8) -> Result<Vec<u8>> {
    // SAFETY: the program passes that many bytes. librdmacm ignores the length of none.
    Ok(if start.is_null() { Vec::new() } else { unsafe { array(start.cast(), len.into()) }?.to_vec() })
}

pub fn connect(id: Ref<Id>, given: Option<&rdma_conn_param>) -> Result<Ref<Id>> {
    let state = &mut *lock(&id.state);
    let (Phase::RouteResolved(remote), Some(binding)) = (state.phase, &state.binding) else {
        return Err(out_of_turn());
    };
    let most = id.device().settings().read_depth.into();
    let offer = offer(id, state, given, Depths { ird: most, ord: most })?;
    state.phase = Phase::Engaged(id.device().connect(binding, remote, state.tos, offer, id.inbox.observer(id))?);
    state.awaits_establish = own_qp(id)?.is_none();
    Ok(id)
}

pub fn accept(id: Ref<Id>, given: Option<&rdma_conn_param>) -> Result<Ref<Id>> {
    let state = &mut *lock(&id.state);
    let Phase::Requested(connection, theirs) = state.phase else { return Err(out_of_turn()) };
    let offer = offer(id, state, given, Depths { ird: theirs.ord, ord: theirs.ird })?;
    id.device().accept(connection, offer, id.inbox.observer(id))?;
    state.phase = Phase::Engaged(connection);
    Ok(id)
}

pub fn reject(id: Ref<Id>, data: *mut c_void, len: u8) -> Result<()> {
    let mut state = lock(&id.state);
    let Phase::Requested(connection, _) = state.phase else { return Err(out_of_turn()) };
    id.device().reject(connection, private_data(data, len)?)?;
    (state.phase, state.has_ended) = (Phase::Engaged(connection), true);
    Ok(())
}

/// iWARP has no third step, so there is nothing left to do.
pub fn establish(id: Ref<Id>) -> Result<()> {
    require(lock(&id.state).awaits_establish, "the id did not connect with the program's own queue pair")
}

pub fn notify(id: Ref<Id>, event: u32) -> Result<()> {
    require(event == IBV_EVENT_COMM_EST && matches!(lock(&id.state).phase, Phase::Engaged(_)), "no such event is due")?;
    Err(Error(libc::EISCONN))
}

pub fn disconnect(id: Ref<Id>) -> Result<Ref<Id>> {
    let Phase::Engaged(connection) = lock(&id.state).phase else { return Err(out_of_turn()) };
    id.device().disconnect(connection);
    Ok(id)
}
