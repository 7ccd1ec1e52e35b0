//! Telling a request that makes the server hang up from one that is only unlucky. No I/O.
//!
//! A server closes the connection, with no error, on a request that is too large or that it does not know. That
//! takes the requests behind it along. So a request that keeps getting lost is next sent alone, and if the
//! server still hangs up, it is refused for a while. Requests of one shape count as the same.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::session::Fault;
use crate::time::Moment;

/// After this many losses in a row, a request is sent alone.
const LOSSES_IN_COMPANY: u8 = 2;
/// After this many in all, it is refused.
const MOST_LOSSES: u8 = 5;

/// No server that works at all limits a request to fewer bytes.
const LEAST_LIMIT: u32 = 1024;

/// What a server may object to in a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shape {
    /// Whether it has a create, in the form that some imitations of ZooKeeper lack.
    creates: bool,
    pub(super) bytes: u32,
}

impl Shape {
    pub(super) fn new(creates: bool, bytes: usize) -> Self {
        Self { creates, bytes: bytes.try_into().unwrap_or(u32::MAX) }
    }

    /// For a read or a delete.
    pub(super) fn at(path: &str) -> Self {
        Self::new(false, path.len())
    }
}

#[derive(Default)]
pub(super) struct Suspects(BTreeMap<Shape, Record>);

struct Record {
    /// Each on another connection, with no answer to such a request in between.
    losses: u8,
    /// The connection of the last.
    connection: u64,
    /// When it is forgotten.
    until: Moment,
}

impl Suspects {
    fn losses(&self, shape: Shape) -> u8 {
        self.0.get(&shape).filter(|record| Moment::now() < record.until).map_or(0, |record| record.losses)
    }

    pub(super) fn must_go_alone(&self, shape: Shape) -> bool {
        (LOSSES_IN_COMPANY..MOST_LOSSES).contains(&self.losses(shape))
    }

    /// Refuses a request that the server is known to hang up on.
    pub(super) fn check(&self, shape: Shape) -> Result<(), Fault> {
        if self.losses(shape) < MOST_LOSSES {
            return Ok(());
        }
        Err(Fault::Other(format!(
            "the server closed the connection {MOST_LOSSES} times in a row on this request, of about {} bytes; \
             that may be past its jute.maxbuffer, or the server may not be ZooKeeper 3.6 or later",
            shape.bytes
        )))
    }

    pub(super) fn answered(&mut self, shape: Shape) {
        self.0.remove(&shape);
    }

    /// The server has hung up on `connection` just after such a request. That is remembered for `memory`.
    pub(super) fn lost(&mut self, shape: Shape, connection: u64, alone: bool, memory: Duration) {
        let (now, losses) = (Moment::now(), self.losses(shape));
        let is_news = self.0.get(&shape).is_none_or(|record| record.connection != connection);
        if is_news && (shape.creates || shape.bytes >= LEAST_LIMIT) && (alone || losses < LOSSES_IN_COMPANY) {
            self.0.retain(|_, record| now < record.until);
            self.0.insert(shape, Record { losses: losses + 1, connection, until: now + memory });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn only_a_request_that_is_lost_alone_on_several_connections_is_refused() {
        let (mut suspects, large, other) = (Suspects::default(), Shape::new(false, 9000), Shape::new(true, 9));
        for connection in [0, 0, 0, 1, 2, 3, 4, 5] {
            assert_eq!(suspects.must_go_alone(large), connection >= 2);
            [large, other].into_iter().for_each(|shape| suspects.lost(shape, connection, false, HOUR));
        }
        suspects.answered(other);
        for connection in 6..9 {
            assert_eq!(suspects.check(large), Ok(()));
            suspects.lost(large, connection, true, HOUR);
        }
        assert!(matches!(suspects.check(large), Err(Fault::Other(cause)) if cause.contains("jute.maxbuffer")));
        assert!(suspects.check(other).is_ok() && !suspects.must_go_alone(other));
    }

    #[test]
    fn old_losses_and_those_of_a_harmless_request_count_for_nothing() {
        for (shape, memory) in [(Shape::new(true, 9), Duration::ZERO), (Shape::at("/a"), HOUR)] {
            let mut suspects = Suspects::default();
            (0..9).for_each(|connection| suspects.lost(shape, connection, true, memory));
            assert!(suspects.check(shape).is_ok() && !suspects.must_go_alone(shape));
        }
    }
}
