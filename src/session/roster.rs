//! Which servers a locker may use: those that it was given, and those that have joined the ensemble since. No I/O.
//!
//! An address that the ensemble announces may be out of reach from here, or lead to another ZooKeeper. So the members
//! that it had at first contact are reached only through the given addresses, which may be a proxy's or a balancer's.
//!
//! Members that joined later are tried once every given server has failed, and then in turns with those. Until a
//! session of ours has attached at such an address, it gets no new session, and its refusals count for nothing. A
//! locker with logins first attaches there without them.

use std::fmt;
use std::net::IpAddr;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Servers;
use super::servers::endpoint;

/// No ensemble has more.
const MOST_MEMBERS: usize = 255;

/// A name or an IP address, and a port.
pub(super) type Host = (String, u16);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Trust {
    /// It is in the connect string.
    Given,
    /// It was announced, and a session of ours has attached there.
    Proved,
    /// It was announced, and may be another ZooKeeper's.
    Unproved,
}

/// A line of `/zookeeper/config`, as far as it says where clients go.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Member {
    id: u64,
    /// `None` for a wildcard, which a server often has in its own line.
    host: Option<String>,
    /// `None` if only the server's own settings have it.
    port: Option<u16>,
}

impl Member {
    /// Leaves out the lines that it cannot read. With `tls`, a secure client address counts where there is one.
    pub(crate) fn parse_all(configuration: &[u8], tls: bool) -> Vec<Self> {
        let text = String::from_utf8_lossy(configuration);
        text.lines().filter_map(|line| Self::parse(line, tls)).take(MOST_MEMBERS).collect()
    }

    /// As in `server.1=zk1:2888:3888|other:2888:3888:observer;0.0.0.0:2181;0.0.0.0:2281`.
    fn parse(line: &str, tls: bool) -> Option<Self> {
        let (id, addresses) = line.strip_prefix("server.")?.split_once('=')?;
        let mut addresses = addresses.split(';').map(|part| Some(part.trim()).filter(|part| !part.is_empty()));
        let (peers, plain, secure) = (addresses.next()??, addresses.next().flatten(), addresses.next().flatten());
        let peer = peers.split('|').next()?.trim_end_matches(":participant").trim_end_matches(":observer");
        let (peer, _) = endpoint(peer.rsplit_once(':')?.0)?;
        let (host, port) = match secure.filter(|_| tls).or(plain) {
            Some(client) if client.contains(':') => endpoint(client).map(|(host, port)| (Some(host), Some(port)))?,
            Some(port) => (None, Some(port.parse().ok().filter(|port| *port > 0)?)),
            None => (None, None),
        };
        let is_specific = |host: &String| !host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified());
        Some(Self { id: id.parse().ok()?, host: host.into_iter().chain([peer]).find(is_specific), port })
    }

    pub(crate) fn address(&self) -> Option<Host> {
        self.host.clone().zip(self.port)
    }

    /// Servers differ in what they show of one member, so with the same id only a contradiction tells two apart.
    fn may_be(&self, other: &Self) -> bool {
        fn agree<T: PartialEq>(one: &Option<T>, other: &Option<T>) -> bool {
            one.is_none() || other.is_none() || one == other
        }
        let is_same_server = self.id == other.id || (self.address().is_some() && other.address().is_some());
        is_same_server && agree(&self.host, &other.host) && agree(&self.port, &other.port)
    }
}

/// It displays as the given servers.
#[derive(Debug)]
pub(crate) struct Roster {
    /// Empty for none. It never changes.
    pub(crate) chroot: String,
    lists: Mutex<Lists>,
    replaced: Notify,
}

#[derive(Debug)]
struct Lists {
    given: Servers,
    /// The latest configuration. Those who were members at first contact have no trust, and are never tried.
    members: Vec<(Member, Option<Trust>)>,
    /// Whether a session has been opened at a given address since that was read. It may be another ensemble's.
    may_be_stale: bool,
}

impl Lists {
    fn is_given(&self, host: (&str, u16)) -> bool {
        self.given.endpoints().any(|given| given == host)
    }
}

impl Roster {
    pub(crate) fn new(given: Servers) -> Self {
        let (chroot, lists) = (given.chroot.clone(), Lists { given, members: Vec::new(), may_be_stale: false });
        Self { chroot, lists: lists.into(), replaced: Notify::new() }
    }

    pub(super) fn given(&self) -> Servers {
        self.lists.lock().given.clone()
    }

    /// Other servers than before make this a first contact, since the announced ones may be what the caller is leaving.
    pub(super) fn replace(&self, given: Servers) {
        let mut lists = self.lists.lock();
        let is_within = |one: &Servers, other: &Servers| one.hosts.iter().all(|host| other.hosts.contains(host));
        if !is_within(&given, &lists.given) || !is_within(&lists.given, &given) {
            lists.given = given;
            lists.members.iter_mut().for_each(|(_, trust)| *trust = None);
            drop(lists);
            self.replaced.notify_one();
        }
    }

    /// Waits until the given servers have changed since this last returned.
    pub(super) async fn replaced(&self) {
        self.replaced.notified().await;
    }

    /// The given ones, and the others that have joined.
    pub(super) fn hosts(&self) -> Vec<(Host, Trust)> {
        let lists = self.lists.lock();
        let given = lists.given.endpoints().map(|(host, port)| ((host.into(), port), Trust::Given));
        let joined = lists.members.iter().filter_map(|(member, trust)| member.address().zip(*trust));
        given.chain(joined.filter(|((host, port), _)| !lists.is_given((host, *port)))).collect()
    }

    /// A handshake at `host` has succeeded, for a session that `is_new` or for one that we had.
    pub(super) fn note_connection(&self, host: (&str, u16), is_new: bool) {
        let mut lists = self.lists.lock();
        lists.may_be_stale |= is_new && lists.is_given(host);
        for (member, trust) in &mut lists.members {
            if member.host.as_deref().zip(member.port) == Some(host) {
                *trust = trust.and(Some(Trust::Proved));
            }
        }
    }

    /// Takes in the configuration that the session's server has. It is empty if that cannot be read.
    pub(super) fn learn(&self, members: Vec<Member>) {
        let mut lists = self.lists.lock();
        let is_known =
            |new: &Member| lists.members.iter().any(|(old, _)| (&old.host, old.port) == (&new.host, new.port));
        if lists.may_be_stale && !members.iter().any(is_known) {
            lists.members.clear();
        }
        lists.may_be_stale = false;
        let if_new = (!lists.members.is_empty()).then_some(Trust::Unproved);
        let merge = |new: Member| match lists.members.iter().find(|(old, _)| old.may_be(&new)) {
            Some((old, trust)) => {
                (Member { host: new.host.or(old.host.clone()), port: new.port.or(old.port), ..new }, *trust)
            }
            None => (new, if_new),
        };
        if !members.is_empty() {
            lists.members = members.into_iter().map(merge).collect();
        }
    }
}

impl fmt::Display for Roster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.given().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_a_line_gives_the_address_for_clients_or_none() {
        for (line, tls, address) in [
            ("a:1:2:participant;b:3", false, Some(("b", 3))),
            ("a:1:2:observer;0.0.0.0:3", false, Some(("a", 3))),
            ("a:1:2;3\r", false, Some(("a", 3))),
            ("a:1:2|b:1:2:participant;0.0.0.0:3", false, Some(("a", 3))),
            ("[0:0:0:0:0:0:0:7]:1:2:participant;[0:0:0:0:0:0:0:0]:3", false, Some(("::7", 3))),
            ("a:1:2:participant;[fe80::1%eth0]:3", false, Some(("fe80::1%eth0", 3))),
            ("a:1:2:participant;b:3;0.0.0.0:4", false, Some(("b", 3))),
            ("a:1:2:participant;b:3;0.0.0.0:4", true, Some(("a", 4))),
            ("a:1:2:participant;b:3", true, Some(("b", 3))),
            ("a:1:2:participant;;b:4", false, None),
            ("a:1:2:participant", false, None),
            ("0.0.0.0:1:2:participant;0.0.0.0:3", false, None),
            ("a:1:2;0", false, None),
            ("a:1:2;b:65536", false, None),
            ("a:1:2;b,c/d:3", false, None),
            (";b:3", false, None),
        ] {
            let text = [b"\xff\ngroup.1=1:2\nserver.1=", line.as_bytes(), b"\nversion=1"].concat();
            let found = Vec::from_iter(Member::parse_all(&text, tls).iter().filter_map(Member::address));
            assert_eq!(found, Vec::from_iter(address.map(|(host, port)| (host.into(), port))), "{line:?}");
        }
    }

    fn roster() -> Roster {
        Roster::new(Servers::parse("given:1,also:1").unwrap())
    }

    /// Takes in lines such as `1=a:1:2;3`, and returns the announced hosts. An unproved one ends in `?`.
    fn learn(roster: &Roster, lines: &str) -> String {
        let text = String::from_iter(lines.split(' ').map(|line| format!("server.{line}\n")));
        roster.learn(Member::parse_all(text.as_bytes(), false));
        let announced = roster.hosts().into_iter().filter(|(_, trust)| *trust != Trust::Given);
        announced.map(|((host, _), trust)| host + if trust == Trust::Unproved { "?" } else { "" }).collect()
    }

    #[test]
    fn a_member_counts_from_when_it_joins_until_it_leaves() {
        let roster = roster();
        assert_eq!(learn(&roster, ""), "");
        assert_eq!(learn(&roster, "1=a:1:2;3 2=b:1:2;3"), "");
        assert_eq!(learn(&roster, "1=a:1:2;3 2=c:1:2;3 3=d:1:2;3"), "c?d?");
        ["a", "c"].into_iter().for_each(|host| roster.note_connection((host, 3), false));
        assert_eq!(learn(&roster, ""), "cd?");
        assert_eq!(learn(&roster, "7=a:1:2;3 4=b:1:2;3"), "b?");
        assert_eq!(learn(&roster, "2=c:1:2;3"), "c?");
    }

    #[test]
    fn a_member_that_another_server_shows_more_of_has_not_joined() {
        let roster = roster();
        assert_eq!(learn(&roster, "1=0.0.0.0:1:2;3 2=b:1:2;3 3=c:1:2 4=d:1:2"), "");
        assert_eq!(learn(&roster, "1=a:1:2;3 2=0.0.0.0:1:2;3 3=c:1:2;3 4=d:1:2"), "");
        assert_eq!(learn(&roster, "1=a:1:2;3 2=e:1:2;3 3=c:1:2;3 4=f:1:2;3"), "e?f?");
    }

    #[test]
    fn other_given_servers_or_another_ensemble_behind_them_are_a_first_contact() {
        let (roster, both) = (roster(), "1=a:1:2;3 2=b:1:2;3");
        learn(&roster, "1=a:1:2;3");
        assert_eq!(learn(&roster, both), "b?");
        roster.replace(Servers::parse("also:1,given:1").unwrap());
        roster.note_connection(("given", 1), true);
        assert_eq!(learn(&roster, both), "b?");
        roster.replace(Servers::parse("given:1").unwrap());
        assert_eq!(learn(&roster, "2=b:1:2;3 3=c:1:2;3"), "c?");
        roster.note_connection(("given", 1), true);
        assert_eq!(learn(&roster, "2=x:1:2;3"), "");
        assert_eq!(learn(&roster, "2=x:1:2;3 3=y:1:2;3"), "y?");
        roster.note_connection(("given", 1), true);
        assert_eq!(learn(&roster, ""), "");
    }
}
