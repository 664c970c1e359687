//! Socket addresses, and `rdma_getaddrinfo`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ptr;

use libc::{AF_INET, AF_INET6, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};
use weft_verbs_abi::*;

use crate::process::Process;
use crate::{Error, Result, require};

/// `None` if the pointer is null or the address has no family.
pub fn read(raw: *const sockaddr) -> Result<Option<SocketAddr>> {
    // SAFETY: the program passes null, or a structure of the size that its family has.
    let (ip, port) = unsafe {
        match raw.as_ref().map_or(libc::AF_UNSPEC, |address| address.sa_family.into()) {
            libc::AF_UNSPEC => return Ok(None),
            AF_INET => {
                let address = raw.cast::<sockaddr_in>().read_unaligned();
                (IpAddr::V4(Ipv4Addr::from(address.sin_addr.s_addr.to_ne_bytes())), address.sin_port)
            }
            AF_INET6 => {
                let address = raw.cast::<sockaddr_in6>().read_unaligned();
                (Ipv6Addr::from(address.sin6_addr.s6_addr).to_canonical(), address.sin6_port)
            }
            _ => return Err(Error(libc::EAFNOSUPPORT)),
        }
    };
    Ok(Some(SocketAddr::new(ip, u16::from_be(port))))
}

pub fn to_storage(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: all three are plain integers, and the storage is as large and as aligned as either.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        let (to, port) = (&raw mut storage, address.port().to_be());
        match address.ip() {
            IpAddr::V4(ip) => {
                let v4 = &mut *to.cast::<sockaddr_in>();
                (v4.sin_family, v4.sin_port, v4.sin_addr.s_addr) = (AF_INET as _, port, ip.to_bits().to_be());
            }
            IpAddr::V6(ip) => {
                let v6 = &mut *to.cast::<sockaddr_in6>();
                (v6.sin6_family, v6.sin6_port, v6.sin6_addr.s6_addr) = (AF_INET6 as _, port, ip.octets());
            }
        }
        storage
    }
}

/// Returns 0, or an `EAI_` code. The result is from `malloc`, so the system's `rdma_freeaddrinfo` frees it.
pub fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
    out: &mut *mut rdma_addrinfo,
) -> Result<c_int> {
    Process::current()?;
    let is_named = !node.is_null() || !service.is_null();
    require(is_named || hints.is_some(), "nothing to look up")?;
    let hints = hints.copied().unwrap_or_default();
    let given = |raw: *mut sockaddr, len| if len == 0 { Ok(None) } else { read(raw) };
    let mut ends = [given(hints.ai_src_addr, hints.ai_src_len)?, given(hints.ai_dst_addr, hints.ai_dst_len)?];
    if is_named {
        match resolve(node, service, &hints) {
            Ok(found) => ends[usize::from(hints.ai_flags & RAI_PASSIVE == 0)] = found,
            Err(code) => return Ok(code),
        }
    }
    let is_datagram = hints.ai_qp_type == IBV_QPT_UD || [RDMA_PS_UDP, RDMA_PS_IPOIB].contains(&hints.ai_port_space);
    let (kind, space) = if is_datagram { (IBV_QPT_UD, RDMA_PS_UDP) } else { (IBV_QPT_RC, RDMA_PS_TCP) };
    let family = ends[1].or(ends[0]).map_or(hints.ai_family, |end| if end.is_ipv4() { AF_INET } else { AF_INET6 });
    let [(ai_src_addr, ai_src_len), (ai_dst_addr, ai_dst_len)] = ends.map(|end| {
        let len = |end: SocketAddr| if end.is_ipv4() { size_of::<sockaddr_in>() } else { size_of::<sockaddr_in6>() };
        end.map_or((ptr::null_mut(), 0), |end| (allocate(to_storage(end)).cast(), len(end) as libc::socklen_t))
    });
    *out = allocate(rdma_addrinfo {
        ai_flags: hints.ai_flags,
        ai_family: family,
        ai_qp_type: if hints.ai_qp_type == 0 { kind } else { hints.ai_qp_type },
        ai_port_space: if hints.ai_port_space == 0 { space } else { hints.ai_port_space },
        ai_src_len,
        ai_dst_len,
        ai_src_addr,
        ai_dst_addr,
        ..Default::default()
    });
    Ok(if out.is_null() { libc::EAI_MEMORY } else { 0 })
}

fn resolve(
    node: *const c_char,
    service: *const c_char,
    hints: &rdma_addrinfo,
) -> std::result::Result<Option<SocketAddr>, c_int> {
    let flag = |ours, theirs| if hints.ai_flags & ours == 0 { 0 } else { theirs };
    // SAFETY: the program passes strings or null, and the list is freed once, after its use.
    unsafe {
        let wanted = libc::addrinfo {
            ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE) | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
            ai_family: if [AF_INET, AF_INET6].contains(&hints.ai_family) { hints.ai_family } else { libc::AF_UNSPEC },
            ai_socktype: libc::SOCK_STREAM,
            ..std::mem::zeroed()
        };
        let mut found = ptr::null_mut();
        match libc::getaddrinfo(node, service, &wanted, &mut found) {
            0 => {
                let address = read((*found).ai_addr);
                libc::freeaddrinfo(found);
                address.map_err(|_| libc::EAI_FAMILY)
            }
            code => Err(code),
        }
    }
}

/// Null if there is no memory.
pub fn allocate<T>(value: T) -> *mut T {
    // SAFETY: `malloc` aligns for any C type.
    unsafe {
        let memory = libc::malloc(size_of::<T>()).cast::<T>();
        if !memory.is_null() {
            memory.write(value);
        }
        memory
    }
}
