//! Joins the port table to the link, which must steer a port here for as long as anything uses it.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};

use weft_cm::{Bind, EPHEMERAL_PORTS, PortInUse, PortSearch, Scope};

use super::binding::{BindOptions, Binding};
use super::state::{Control, Device};
use crate::deferred::Lease;
use crate::{ConnectionId, Error, Result};

/// For each engine, how many ports are passed over in search of one that steers a connection to the right engine.
const STEERING_TRIES: usize = 32;

impl Control {
    /// Changes a binding's terms, unless others on its port stand in the way.
    pub(super) fn rebind(&mut self, binding: &mut Binding, bind: Bind) -> Result<()> {
        self.ports.bindings(binding.space).rebind(binding.bind, bind).map_err(in_use)?;
        binding.bind = bind;
        Ok(())
    }
}

fn in_use(_: PortInUse) -> Error {
    Error(libc::EADDRINUSE)
}

impl Device {
    /// Binds one of the device's addresses, or a wildcard. Port 0 asks for any.
    pub fn bind(self: &Arc<Self>, address: SocketAddr, options: BindOptions) -> Result<Binding> {
        let control = &mut *self.control();
        self.start(control)?;
        if !address.ip().is_unspecified() && !self.owns(address.ip()) {
            return Err(self.explain_foreign(address.ip()));
        }

        if self.speaks_roce() && control.qps.bindings.is_empty() {
            self.claim_slot(control)?;
        }

        let binding = self.bind_with(control, address, options).inspect_err(|&error| explain(error, address.port()))?;
        let may_listen = options.toward.is_none();
        if may_listen {
            self.each_iwarp(|carrier| carrier.listeners().start_grace(binding.bind.port, self.now()));
            let _ = self.with_iwarp(0, |carrier| carrier.expect_listener(binding.bind.scope, binding.bind.port));
            let _ = self.with_cm(|cm, now| cm.manager.start_grace(binding.space, binding.bind.port, now));
        }
        Ok(binding)
    }

    /// [`Self::bind`] for a caller that has started the link and holds the control lock. It logs nothing.
    pub(super) fn bind_with(
        &self,
        control: &mut Control,
        address: SocketAddr,
        options: BindOptions,
    ) -> Result<Binding> {
        if address.port() != 0 {
            return self.bind_port(control, address, options, true);
        }

        let engines = self.cores().len();
        let engine = (control.ports.last_engine + 1) % engines;
        control.ports.last_engine = engine;

        // When few ports are left, one for another engine is better than none.
        match self.bind_ephemeral(control, address.ip(), options, engine, STEERING_TRIES * engines) {
            Err(Error(libc::EADDRNOTAVAIL)) => self.bind_ephemeral(control, address.ip(), options, engine, 0),
            result => result,
        }
    }

    /// Binds any free port. Up to `most_passed_over` are passed over because they would not steer the connection to `engine`.
    fn bind_ephemeral(
        &self,
        control: &mut Control,
        address: IpAddr,
        options: BindOptions,
        engine: usize,
        most_passed_over: usize,
    ) -> Result<Binding> {
        let network = self.network().ok_or(Error(libc::ENETDOWN))?;
        let mut search = PortSearch::default();
        while let Some(port) = control.ports.table.next_ephemeral(&mut search, |range| control.random.within(range)) {
            let local = SocketAddr::new(address, port);
            let is_steered = self.cores().len() > 1 && search.offered() <= most_passed_over;
            let reaches_other_engine = |remote| is_steered && network.rss.queue_for(remote, local) != engine;
            let is_unfit = |remote| remote == local || reaches_other_engine(remote);
            if options.toward.is_some_and(is_unfit) {
                continue;
            }

            match self.bind_port(control, local, options, false) {
                // Another process on the link has it.
                Err(Error(libc::EADDRINUSE)) => {}
                result => return result,
            }
        }
        Err(Error(libc::EADDRNOTAVAIL))
    }

    /// Gives a connection another local port, with which the segments from `remote` reach its engine.
    pub(super) fn rebind_connection(
        &self,
        control: &mut Control,
        connection: ConnectionId,
        source: IpAddr,
        remote: SocketAddr,
    ) {
        let options = BindOptions { toward: Some(remote), ..BindOptions::default() };
        let binding = self.bind_ephemeral(control, source, options, connection.engine(), usize::MAX);

        // The lease alone keeps the port, as for any connection that outlives its binding.
        let lease = binding.inspect_err(|&error| explain(error, 0)).ok().map(|binding| {
            control.ports.table.unbind(binding.bind);
            binding.lease
        });
        let _ = self.with_iwarp(connection.engine(), |carrier| carrier.rebind(connection, remote, lease));
    }

    fn bind_port(
        &self,
        control: &mut Control,
        address: SocketAddr,
        options: BindOptions,
        is_named: bool,
    ) -> Result<Binding> {
        let port = address.port();
        let scope = Scope { address: address.ip(), v6_only: options.v6_only };
        let bind = Bind { port, scope, reuse: options.reuse };

        // A port that is not open has no bindings, so once it is claimed nothing can fail.
        if self.has_udp_ports() {
            self.claim_udp_port(port, options, is_named)?;
        } else if control.ports.table.get(port).is_none() {
            self.with_carrier(0, |carrier| carrier.claim_port(port))??;
        }
        control.ports.bindings(options.space).bind(bind).map_err(in_use)?;

        let table = &mut control.ports.table;
        let held = table.get(port).and_then(Weak::upgrade);
        let lease = held.unwrap_or_else(|| Arc::new(Lease { port, deferred: self.deferred.clone() }));
        table.open(port, Arc::downgrade(&lease));
        Ok(Binding { space: options.space, bind, lease, host_only: options.host_only, is_listening: false })
    }

    /// Changes `v6_only` and `reuse` for a binding that does not listen. Fails with `EADDRINUSE` if it would then
    /// conflict with another.
    pub fn rebind(&self, binding: &mut Binding, options: BindOptions) -> Result<()> {
        let scope = Scope { v6_only: options.v6_only, ..binding.bind.scope };
        let bind = Bind { scope, reuse: options.reuse, ..binding.bind };
        self.control().rebind(binding, bind)
    }

    /// Frees a port and ends its listener. Connections on it live on.
    pub fn unbind(&self, binding: Binding) {
        let control = &mut *self.control();
        self.unbind_with(control, binding);
        self.run_deferred_work(control);
    }

    /// [`Self::unbind`] for a caller that holds the control lock.
    /// The link gets the port back with the next deferred work.
    pub(super) fn unbind_with(&self, control: &mut Control, binding: Binding) {
        control.ports.bindings(binding.space).unbind(binding.bind);
        if binding.is_listening && self.speaks_roce() {
            let _ = self.with_cm(|cm, now| cm.unlisten((binding.space, binding.address()), now));
        } else if binding.is_listening {
            self.end_listener(binding.address());
        }
    }

    /// Gives a port back to the link, unless it has been bound again since its last lease ended.
    pub(super) fn release_port(&self, control: &mut Control, port: u16) {
        let is_unused = control.ports.table.get(port).is_some_and(|lease| lease.strong_count() == 0);
        if !is_unused {
            return;
        }

        control.ports.table.close(port);
        self.each_iwarp(|carrier| carrier.listeners().end_grace(port));
        let _ = self.with_cm(|cm, _| cm.manager.end_grace(port));
        let _ = self.with_carrier(0, |carrier| carrier.release_port(port));
    }
}

/// Logs why a port could not be bound.
fn explain(error: Error, port: u16) {
    match error.0 {
        // Not an error: programs such as Ceph try port after port, and each reports a failure that matters to it.
        libc::EADDRINUSE => tracing::debug!("port {port} is in use"),
        libc::EACCES => tracing::error!("only root may have port {port}; choose one from 1024"),
        libc::EADDRNOTAVAIL => {
            let (first, last) = EPHEMERAL_PORTS.into_inner();
            tracing::error!("every port from {first} to {last} is in use; destroy rdma_cm ids that are not needed");
        }
        _ => {}
    }
}
