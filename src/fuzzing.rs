//! What the targets in `tests/fuzz` check. No input may cause a panic, and what is accepted has to make sense.

#![allow(missing_docs)]

use crate::queue::node::Node;
use crate::recipe::shards::plan::Plan;
use crate::session::{Member, Servers, path};

pub fn connect_string(text: &str) {
    if let Ok(servers) = Servers::parse(text) {
        let (hosts, chroot) = (servers.to_string(), &servers.chroot);
        assert_eq!(Servers::parse(&hosts).unwrap().to_string(), hosts);
        assert!(chroot.is_empty() || path::validate("", chroot).is_ok());
        // A second parse would take a last quote or space for wrapping, and a backslash for an escape.
        if !chroot.ends_with(|last: char| last.is_whitespace() || "\"'".contains(last)) && !chroot.contains("\\:") {
            assert_eq!(Servers::parse(&format!("{hosts}{chroot}")).as_ref(), Ok(&servers));
        }
    }
    if path::validate("", text).is_ok() && text != "/" {
        assert_eq!(path::join(path::parent(text).unwrap_or("/"), path::name(text)), text);
    }
}

pub fn configuration(text: &[u8]) {
    let members = [false, true].into_iter().flat_map(|tls| Member::parse_all(text, tls));
    for (host, port) in members.filter_map(|member| member.address()) {
        let servers = Servers::parse(&format!("{host}:{port}")).unwrap();
        assert_eq!(Vec::from_iter(servers.endpoints()), [(&*host, port)]);
    }
}

pub fn first_replies(sent: &[u8]) {
    crate::session::fuzz_replies(sent);
}

pub fn node_name(name: &str) {
    if Node::parse(name).is_some() {
        assert!(name.bytes().rev().take_while(u8::is_ascii_digit).count() >= 9);
    }
}

pub fn node_data(data: &[u8]) {
    crate::queue::fuzz_note(data);
    if let Ok(plan) = Plan::parse("/plan", data) {
        assert_eq!(Plan::parse("/plan", &plan.to_bytes()), Ok(plan));
    }
}

pub fn store_url(url: &str) {
    crate::store::fuzz_url(url);
}
