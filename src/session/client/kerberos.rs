//! Kerberos, through the system's GSSAPI library.

use libgssapi::context::{ClientCtx, CtxFlags};
use libgssapi::name::Name;
use libgssapi::oid::{GSS_MECH_KRB5, GSS_NT_HOSTBASED_SERVICE};
use zookeeper_client as zk;

use crate::error::{Cause, Error};

/// The servers' principal: `service`, or `service/host` if they all share one.
#[derive(Debug, Clone)]
pub(crate) struct Principal(pub(crate) String);

impl Principal {
    fn parts(&self) -> (&str, Option<&str>) {
        self.0.split_once('/').map_or((&self.0, None), |(service, host)| (service, Some(host)))
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let (service, host) = self.parts();
        let name = |part: &str| (1..256).contains(&part.len()) && !part.contains(['/', '@', '\0']);
        if name(service) && host.is_none_or(name) {
            return Ok(());
        }
        let cause = "write `zookeeper` or `zookeeper/host`; the realm comes from krb5.conf";
        Err(Error::invalid("Kerberos service", cause))
    }

    /// For a connection to `host`, whichever of its addresses that goes to.
    pub(crate) fn options(&self, host: &str) -> zk::SaslOptions {
        let (service, shared) = self.parts();
        let options = zk::SaslOptions::gssapi().with_username(service.to_owned());
        options.with_hostname(shared.unwrap_or(host).to_owned()).into()
    }

    /// Takes the client's first step, which needs a ticket for the server, to see its error.
    pub(super) async fn probe(&self, host: &str) -> Option<Cause> {
        let (service, shared) = self.parts();
        let target = format!("{service}@{}", shared.unwrap_or(host));
        let ticket = crate::thread::unblock(move || {
            let name = Name::new(target.as_bytes(), Some(&GSS_NT_HOSTBASED_SERVICE))?;
            ClientCtx::new(None, name, CtxFlags::empty(), Some(&GSS_MECH_KRB5)).step(None, None).map(drop)
        });
        let error = ticket.await.ok()?.err()?;
        Some(Cause::new(format!("there is no Kerberos ticket for the server; see kinit: {error}"), error))
    }
}
