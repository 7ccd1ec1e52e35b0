//! The connect strings that lead to a simulated ZooKeeper, and the settings that it refuses.
//!
//! A host is `sim7.zklock.invalid` for machine 7, or `link2.sim7.zklock.invalid` for one of its uplinks. No real host can
//! have such a name. A port is a member's index, plus one. A run in virtual time is `sim0` on its own thread, so that a seed
//! also repeats the text of its errors.

use std::collections::{BTreeMap, BTreeSet};

use super::machine::{Machine, VirtualClock, machine_of_this_thread};
use super::model::{Uplink, Wires, rights};
use crate::clock::Clock;
use crate::error::Error;
use crate::lock::ClientId;
use crate::session::{Config, Servers};

const DOMAIN: &str = ".zklock.invalid";
const MIXED: &str = "it mixes one `sim::ZooKeeper` with other servers";

/// Without an `uplink`, each locker gets one of its own.
pub(super) fn host(machine: &Machine, uplink: Option<usize>) -> String {
    let number = if machine.is_virtual { 0 } else { machine.number };
    format!("{}sim{number}{DOMAIN}", uplink.map(|uplink| format!("link{uplink}.")).unwrap_or_default())
}

pub(super) fn connect_string(host: &str, members: usize) -> String {
    Vec::from_iter((1..=members).map(|port| format!("{host}:{port}"))).join(",")
}

/// The number of the machine, and that of the uplink.
pub(super) fn parse(host: &str) -> Option<(u32, Option<usize>)> {
    let host = host.to_ascii_lowercase();
    let (uplink, machine) = host.strip_suffix(DOMAIN)?.split_once("sim")?;
    let uplink = match uplink {
        "" => None,
        _ => Some(uplink.strip_prefix("link")?.strip_suffix('.')?.parse().ok()?),
    };
    Some((machine.parse().ok()?, uplink))
}

/// A locker cannot change between real servers and a model, or between two models.
pub(crate) fn check_same_machine(old: &Servers, new: &Servers) -> Result<(), Error> {
    let machines = old.endpoints().chain(new.endpoints()).map(|(host, _)| parse(host).map(|(number, _)| number));
    if BTreeSet::from_iter(machines).len() > 1 { Err(Error::invalid("connect string", MIXED)) } else { Ok(()) }
}

/// The network and the id of a new locker, or `None` if its `servers` are real ones.
pub(crate) fn wires_to(servers: &Servers, config: &Config) -> Result<Option<(Wires, ClientId)>, Error> {
    let hosts = BTreeMap::from_iter(servers.endpoints().map(|(host, _)| (host, parse(host))));
    let Some((number, _)) = hosts.values().find_map(|place| *place) else { return Ok(None) };
    let invalid = |cause| Error::invalid("connect string", cause);
    if hosts.values().any(|place| place.is_none_or(|(other, _)| other != number)) {
        return Err(invalid(MIXED));
    }
    let gone = || invalid("its `sim::ZooKeeper` has been dropped, or is another process's; keep it in a variable");
    let elsewhere =
        || invalid("only the thread that runs `sim::explore` can connect to its ZooKeeper, and only meanwhile");
    let number = if number == 0 { machine_of_this_thread().ok_or_else(elsewhere)? } else { number };
    let machine = Machine::find(number).ok_or_else(gone)?;
    if let Some(what) = unmodelled(config).filter(|_| !machine.with_model(|model| model.ignores_logins)) {
        return Err(Error::invalid(what, "`sim::ZooKeeper` does not model that; test it on a real server"));
    }
    let (name, uplinks) = machine.with_model(|model| {
        let mut uplinks = BTreeMap::new();
        for (host, place) in hosts {
            let uplink = place.and_then(|(_, uplink)| uplink).unwrap_or_else(|| {
                model.uplinks.push(Uplink::default());
                model.uplinks.len() - 1
            });
            model.uplinks.get(uplink).ok_or_else(gone)?;
            uplinks.insert(host.to_owned(), uplink);
        }
        model.lockers += 1;
        Ok::<_, Error>((name_of(model.lockers, config), uplinks))
    })?;
    let client =
        ClientId::unique(if machine.is_virtual { Clock::Virtual(VirtualClock::of(&machine)) } else { Clock::Real });
    if machine.is_virtual {
        machine.journal.lock().name(client, name.clone());
    }
    Ok(Some((Wires::new(machine, name, uplinks, config.session_timeout), client)))
}

/// What a failure's report calls a locker. The default identity would differ from run to run.
fn name_of(number: usize, config: &Config) -> String {
    let is_own = !config.identity.is_empty() && config.identity != Config::default().identity;
    if is_own { format!("locker {number} ({})", config.identity.escape_debug()) } else { format!("locker {number}") }
}

fn unmodelled(config: &Config) -> Option<&'static str> {
    let is_plain = |acl: &Vec<_>| rights(acl).is_some();
    let settings = [
        #[cfg(feature = "tls")]
        ("TLS setting", config.tls.is_some()),
        #[cfg(feature = "sasl")]
        ("SASL or Kerberos login", config.sasl.is_some()),
        ("digest login", !config.digests.is_empty()),
        ("ACL, which is not just one `Acl::anyone`", ![&config.node_acl, &config.parent_acl].into_iter().all(is_plain)),
    ];
    settings.into_iter().find_map(|(what, is_set)| is_set.then_some(what))
}
