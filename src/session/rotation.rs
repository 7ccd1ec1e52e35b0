//! The order in which servers are tried. No I/O.

use std::collections::VecDeque;

use super::connection::Address;
use crate::time::Moment;

/// Each server, and until when it is shunned. The one that was tried longest ago comes first.
#[derive(Default)]
pub(super) struct Rotation(VecDeque<(Address, Moment)>);

impl Rotation {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Takes in the addresses that a host now has. New ones go anywhere, so that clients spread out.
    pub(super) fn learn(&mut self, host: (&str, u16), found: Vec<Address>) {
        self.0.retain(|(known, _)| known.endpoint() != host || found.contains(known));
        for address in found {
            if self.0.iter().all(|(known, _)| *known != address) {
                self.0.insert(fastrand::usize(..=self.0.len()), (address, Moment::default()));
            }
        }
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.0.iter().map(|(address, _)| address)
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&Address) -> bool) {
        self.0.retain(|(address, _)| keep(address));
    }

    /// Of those whose turn it is, the next that is not shunned, or else simply the next.
    pub(super) fn next(&mut self, now: Moment, has_turn: impl Fn(&Address) -> bool) -> Option<Address> {
        let rank = |(address, shunned_until): &(Address, Moment)| (!has_turn(address), now < *shunned_until);
        let index = (0..self.0.len()).min_by_key(|index| rank(&self.0[*index]))?;
        let server = self.0.remove(index)?;
        self.0.push_back(server.clone());
        Some(server.0)
    }

    /// Sends a server to the back. Until that moment, it is tried only if all the others are shunned too.
    pub(super) fn shun(&mut self, address: &Address, until: Moment) {
        self.0.retain(|(known, _)| known != address);
        self.0.push_back((address.clone(), until));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(last: u8) -> Address {
        Address { host: "zk".into(), port: 1, ip: Some([127, 0, 0, last].into()) }
    }

    fn picks(rotation: &mut Rotation, now: u64, count: usize) -> Vec<Address> {
        let mut picks = Vec::from_iter((0..count).filter_map(|_| rotation.next(Moment(now), |_| true)));
        picks.sort_by_key(|address| address.ip);
        picks
    }

    #[test]
    fn every_address_of_a_name_gets_its_turn_and_a_silent_one_waits() {
        let mut rotation = Rotation::default();
        rotation.learn(("zk", 1), [1, 2, 3].map(address).into());
        assert_eq!(picks(&mut rotation, 0, 3), [1, 2, 3].map(address));
        rotation.shun(&address(2), Moment(10));
        assert_eq!(picks(&mut rotation, 9, 4), [1, 1, 3, 3].map(address));
        assert_eq!(picks(&mut rotation, 10, 3), [1, 2, 3].map(address));

        rotation.learn(("zk", 1), [3, 4].map(address).into());
        [3, 4].map(address).iter().for_each(|address| rotation.shun(address, Moment(20)));
        assert_eq!(picks(&mut rotation, 11, 2), [3, 4].map(address));
    }
}
