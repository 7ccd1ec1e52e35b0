//! Connect strings, as people write them for the JVM client.

use std::fmt;
use std::net::Ipv6Addr;
use std::ops::RangeInclusive;

use super::path;
use crate::error::Error;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Servers {
    /// Each as `host:port`.
    pub(super) hosts: Vec<String>,
    /// Empty for none.
    pub(crate) chroot: String,
}

impl Servers {
    pub(crate) fn parse(text: &str) -> Result<Self, Error> {
        let invalid = |cause: String| Error::invalid("connect string", cause);
        // Properties files escape colons, and YAML and shell files quote.
        let text = text.trim_start_matches('\u{feff}').trim().trim_matches(['"', '\'']).replace("\\:", ":");
        let text = ["zk://", "zookeeper://"].iter().find_map(|scheme| text.strip_prefix(scheme)).unwrap_or(&text);
        if let Some((before, _)) = text.split_once('@')
            && (!before.contains('/')
                || before.contains("://")
                || text.rsplit('@').next().is_some_and(|s| s.contains(':')))
        {
            return Err(invalid("it must not contain credentials; give those to the builder".into()));
        }
        if let Some((scheme, _)) = text.split_once("://") {
            return Err(invalid(format!("ZooKeeper has no {scheme:?} scheme; write host:port,host:port/chroot")));
        }
        let (hosts, chroot) = text.split_at(text.find('/').unwrap_or(text.len()));
        // Another client's settings, which may hold a password.
        if hosts.contains('=') {
            return Err(invalid("it takes no settings; write host:port,host:port/chroot".into()));
        }
        let chroot = chroot.trim_end().trim_end_matches('/');
        // The JVM client would quietly take "/a,zk2:2181/a" as the chroot, so no reading of it is safe.
        if let Some((stray, remedy)) = chroot.chars().find_map(|c| Some((c, remedy_in_chroot(c)?))) {
            return Err(invalid(format!("its chroot contains {stray:?}; {remedy}")));
        }
        if !chroot.is_empty() {
            path::validate("", chroot)?;
        }
        let hosts = hosts.split(',').map(str::trim).filter(|host| !host.is_empty());
        let hosts = hosts.map(|host| address(host).map_err(|cause| invalid(format!("{host:?} {cause}"))));
        let hosts: Vec<_> = hosts.collect::<Result<_, _>>()?;
        if hosts.is_empty() {
            return Err(invalid("it names no server; write host:port,host:port/chroot".into()));
        }
        Ok(Self { hosts, chroot: chroot.into() })
    }

    /// Each host, without brackets, and its port.
    pub(crate) fn endpoints(&self) -> impl Iterator<Item = (&str, u16)> {
        self.hosts.iter().filter_map(|address| split(address))
    }
}

/// The host, without brackets, and the port of what could be one server of a connect string.
pub(super) fn endpoint(text: &str) -> Option<(String, u16)> {
    split(&address(text).ok()?).map(|(host, port)| (host.into(), port))
}

fn split(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    Some((host.trim_matches(['[', ']']), port.parse().ok()?))
}

impl fmt::Display for Servers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.hosts.join(","))
    }
}

/// What to do about a character that shows a slip, and not a chroot. A locker under a mistyped chroot would exclude nobody.
fn remedy_in_chroot(c: char) -> Option<&'static str> {
    Some(match c {
        _ if c.is_whitespace() || ",;:|，；：｜、。／".contains(c) => {
            "separate servers with commas, and the chroot goes once, after the last: zk1:2181,zk2:2181/chroot"
        }
        '?' | '&' | '#' => "it takes no settings or comments; give settings to the builder",
        '$' | '%' | '{' | '}' | '<' | '>' => "is that a placeholder that was never filled in?",
        '"' | '\'' | '`' | '\\' | '[' | ']' | '(' | ')' | '\u{2018}'..='\u{201f}' => {
            "remove the quotes, brackets or escapes"
        }
        _ if INVISIBLE.iter().any(|range| range.contains(&c.into())) => {
            "that character is invisible, so type the string again"
        }
        '\u{2010}'..='\u{2027}' | '\u{2212}' | '\u{ff01}'..='\u{ff0f}' | '\u{ff1a}'..='\u{ff20}' => {
            "that punctuation only looks like ASCII, so type the string again"
        }
        _ => return None,
    })
}

/// Unicode's default-ignorable code points, as far as ZooKeeper allows them in a path.
const INVISIBLE: [RangeInclusive<u32>; 13] = [
    0xad..=0xad,
    0x34f..=0x34f,
    0x61c..=0x61c,
    0x115f..=0x1160,
    0x17b4..=0x17b5,
    0x180b..=0x180f,
    0x200b..=0x200f,
    0x202a..=0x202e,
    0x2060..=0x206f,
    0x3164..=0x3164,
    0xfe00..=0xfe0f,
    0xfeff..=0xfeff,
    0xffa0..=0xffa0,
];

fn address(entry: &str) -> Result<String, &'static str> {
    let (host, port) = match entry.rsplit_once(':') {
        Some((host, port)) if !entry.ends_with(']') => (host, port),
        _ => (entry, "2181"),
    };
    let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    let is_name = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    let (ip, zone) = bare.split_at(bare.find('%').unwrap_or(bare.len()));
    let host = if let Ok(ip) = ip.parse::<Ipv6Addr>()
        && zone.strip_prefix('%').is_none_or(is_name)
    {
        format!("[{ip}{zone}]")
    } else if is_name(host) {
        host.into()
    } else {
        return Err("is not host, host:port or [IPv6]:port; separate servers with commas");
    };
    match port.parse::<u16>() {
        Ok(port @ 1..) => Ok(format!("{host}:{port}")),
        _ => Err("needs a port from 1 to 65535"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_from_jvm_configuration_work() {
        for (text, hosts, chroot) in [
            ("zk1", "zk1:2181", ""),
            ("zk1:1,zk2:2/shop/eu", "zk1:1,zk2:2", "/shop/eu"),
            (" zk1:1 , zk2 ,\n", "zk1:1,zk2:2181", ""),
            ("zk1:1/", "zk1:1", ""),
            ("zk1:1,/shop/", "zk1:1", "/shop"),
            ("\"zk1\\:1/shop\"", "zk1:1", "/shop"),
            ("zk://zk_1.example:1/a@b", "zk_1.example:1", "/a@b"),
            ("\u{feff}zk1/счёт/env=eu-1.a_b\r\n", "zk1:2181", "/счёт/env=eu-1.a_b"),
            ("[::1%1]:7,[fe80::1%eth0]", "[::1%1]:7,[fe80::1%eth0]:2181", ""),
            ("[::1],[::2]:7,0:0:0:0:0:0:0:3:8", "[::1]:2181,[::2]:7,[::3]:8", ""),
        ] {
            let servers = Servers::parse(text).unwrap();
            assert_eq!((servers.to_string().as_str(), servers.chroot.as_str()), (hosts, chroot), "{text:?}");
        }
    }

    #[test]
    fn each_flaw_is_named_and_no_password_is_repeated() {
        for (text, cause) in [
            ("", "names no server"),
            (",/shop", "names no server"),
            ("zk1:0", "port"),
            ("zk1:65536", "port"),
            ("zk1:", "port"),
            (":2181", "is not host"),
            ("zk1:1 zk2:2", "commas"),
            ("zookeeper.connect=zk1:1", "no settings"),
            ("zk1:1/a,zk2:2/a", "goes once"),
            ("zk1:1/prod zk2:2/prod", "goes once"),
            ("zk1/prod zk2/prod", "goes once"),
            ("zk1:1/prod;zk2:2/prod", "goes once"),
            ("zk1:1/prod\nzk2:2/prod", "goes once"),
            ("zk1:1/ prod", "contains ' '"),
            ("zk1:1/prod\u{a0}/eu", "contains '\\u{a0}'"),
            ("zk1/prod:2181", "contains ':'"),
            ("zk1:1/prod?password=hunter2", "no settings"),
            ("zk1:1/prod#eu", "no settings or comments"),
            ("zk1:1/${ENV}", "placeholder"),
            ("zk1:1/\"prod\"", "quotes"),
            ("zk1:1/prod\u{200b}", "invisible"),
            ("zk1:1/prod\u{fe0f}", "invisible"),
            ("zk1/prod，zk2/prod", "goes once"),
            ("zk1:1/prod–eu", "looks like ASCII"),
            ("[::1%]:1", "is not host"),
            ("zk1/a//b", "'//'"),
            ("zk1/zookeeper", "reserved"),
            ("http://zk1", "scheme"),
            ("host=db password=hunter2", "no settings"),
            ("zk://ann:hunter2@zk1", "credentials"),
            ("ann:hunter2/x@zk1:2181", "credentials"),
        ] {
            let message = Servers::parse(text).unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{text:?}: {message}");
        }
    }

    #[test]
    fn any_text_is_refused_or_parses_to_a_fixed_point() {
        let pieces =
            ["zk", "1", "2181", ":", "::", ",", "/", "[", "]", " ", ".", "é", "@", "\\", "\"", "://", "\0", "%"];
        let mut random = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for _ in 0..50_000 {
            let text: String = (0..random.usize(..8)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            if let Ok(servers) = Servers::parse(&text) {
                assert_eq!(Servers::parse(&servers.to_string()).unwrap().hosts, servers.hosts, "{text:?}");
                accepted += 1;
            }
        }
        assert!(accepted > 1000);
    }
}
