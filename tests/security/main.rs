//! TLS, SASL and ACLs, against real secured servers.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod acl;
mod crossing;
mod inherit;
mod java;
#[cfg(all(feature = "cli", feature = "kerberos"))]
mod kerberos;
mod rig;
mod sasl;
mod tls;
