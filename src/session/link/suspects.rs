//! Telling a request that makes the server hang up from one that is only unlucky. No I/O.
//!
//! A server closes the connection, with no error, on a request that is too large or that it does not know. That
//! takes the requests behind it along. So requests that keep getting lost are next sent alone, and if the
//! server still hangs up, they are refused for a while. A loss tells against every larger request too, and an
//! answer clears every smaller one.

use std::time::Duration;

use crate::session::Fault;
use crate::time::Moment;

/// After losses on this many connections, suspects are sent alone.
const LOSSES_IN_COMPANY: usize = 2;
/// After this many more, they are refused.
const LOSSES_ALONE: usize = 3;

/// No server that works at all limits a request to fewer bytes.
const LEAST_LIMIT: u32 = 1024;

/// What a server may object to in a request.
#[derive(Debug, Clone, Copy)]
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
pub(super) struct Suspects {
    large: Case,
    /// All small creates count as one size.
    small_creates: Case,
    /// Once this is set, no small create is a suspect.
    creates_work: bool,
}

/// The evidence against one kind of request.
#[derive(Default)]
struct Case {
    /// At most one for each connection, oldest first. No request of their size has been answered since.
    losses: Vec<Loss>,
    /// Requests of up to this size have been answered since they were last lost.
    cleared: u32,
    /// When the losses are forgotten.
    until: Moment,
}

struct Loss {
    connection: u64,
    /// That of the largest request which was lost with the connection.
    size: u32,
    alone: bool,
}

impl Suspects {
    /// The case that such a request belongs to, and the size that it has there.
    fn case(&mut self, shape: Shape) -> Option<(&mut Case, u32)> {
        let (case, size) = match shape {
            Shape { bytes: LEAST_LIMIT.., .. } => (&mut self.large, shape.bytes),
            Shape { creates: true, .. } if !self.creates_work => (&mut self.small_creates, 1),
            _ => return None,
        };
        if !case.losses.is_empty() && case.until <= Moment::now() {
            *case = Case::default();
        }
        Some((case, size))
    }

    pub(super) fn must_go_alone(&mut self, shape: Shape) -> bool {
        self.case(shape).is_some_and(|(case, size)| {
            case.losses.len() >= LOSSES_IN_COMPANY && size > case.cleared && !case.bars(size)
        })
    }

    /// Refuses a request that the server is known to hang up on.
    pub(super) fn check(&mut self, shape: Shape) -> Result<(), Fault> {
        let (tries, bytes) = (LOSSES_IN_COMPANY + LOSSES_ALONE, shape.bytes);
        mark!("a request is refused as too large", self.case(shape).is_some_and(|(case, size)| case.bars(size)));
        match self.case(shape) {
            Some((case, size)) if case.bars(size) => Err(Fault::Other(format!(
                "the server closed the connection {tries} times in a row on such a request, of about {bytes} bytes; \
                 that may be past its jute.maxbuffer, or the server may not be ZooKeeper 3.6 or later"
            ).into())),
            _ => Ok(()),
        }
    }

    /// The server has made a node for this session.
    pub(super) fn note_create(&mut self) {
        self.creates_work = true;
    }

    pub(super) fn answered(&mut self, shape: Shape) {
        self.creates_work |= shape.creates;
        if let Some((case, size)) = self.case(shape) {
            case.losses.retain(|loss| loss.size > size);
            case.cleared = case.cleared.max(size);
        }
    }

    /// The server has hung up on `connection` just after such a request. That is remembered for `memory`.
    pub(super) fn lost(&mut self, shape: Shape, connection: u64, alone: bool, memory: Duration) {
        let Some((case, size)) = self.case(shape) else { return };
        (case.cleared, case.until) = (case.cleared.min(size - 1), Moment::now() + memory);
        if let Some(last) = case.losses.last_mut().filter(|last| last.connection == connection) {
            last.size = last.size.max(size);
        } else if alone || case.losses.len() < LOSSES_IN_COMPANY {
            case.losses.push(Loss { connection, size, alone });
        }
    }
}

impl Case {
    fn bars(&self, size: u32) -> bool {
        self.losses.iter().filter(|loss| loss.alone && loss.size <= size).count() >= LOSSES_ALONE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn only_a_size_that_is_lost_alone_on_several_connections_is_refused() {
        let mut suspects = Suspects::default();
        let [small, large, larger] = [2000, 9000, 9001].map(|bytes| Shape::new(false, bytes));
        for connection in [0, 0, 0, 1, 2, 3, 4, 5] {
            assert_eq!(suspects.must_go_alone(large), connection >= 2);
            [large, small].into_iter().for_each(|shape| suspects.lost(shape, connection, false, HOUR));
        }
        suspects.answered(small);
        for connection in 6..9 {
            assert_eq!(suspects.check(large), Ok(()));
            suspects.lost(large, connection, true, HOUR);
        }
        for shape in [large, larger] {
            assert!(matches!(suspects.check(shape), Err(Fault::Other(cause)) if cause.text.contains("jute.maxbuffer")));
        }
        assert!(suspects.check(small).is_ok() && !suspects.must_go_alone(small));
    }

    #[test]
    fn a_thousand_sizes_in_any_order_cost_few_connections_and_only_those_past_the_limit_are_refused() {
        for seed in 0..20 {
            let (mut suspects, mut connection) = (Suspects::default(), 0);
            let mut sizes = Vec::from_iter(19_500..20_500);
            fastrand::Rng::with_seed(seed).shuffle(&mut sizes);
            let mut waiting = std::collections::VecDeque::from(sizes);
            while let Some(bytes) = waiting.pop_front() {
                let shape = Shape::new(true, bytes);
                if suspects.check(shape).is_err() {
                    assert!(bytes >= 20_000, "{bytes}");
                } else if bytes < 20_000 {
                    suspects.answered(shape);
                } else {
                    let alone = suspects.must_go_alone(shape);
                    suspects.lost(shape, connection, alone, HOUR);
                    connection += 1;
                    waiting.push_back(bytes);
                }
            }
            assert!(connection < 40, "seed {seed}: {connection} connections");
        }
    }

    #[test]
    fn a_small_create_is_a_suspect_only_until_one_has_worked() {
        let (mut suspects, create) = (Suspects::default(), Shape::new(true, 9));
        (0..5).for_each(|connection| suspects.lost(create, connection, connection >= 2, HOUR));
        assert!(suspects.check(create).is_err());
        suspects.note_create();
        (5..15).for_each(|connection| suspects.lost(create, connection, true, HOUR));
        assert!(suspects.check(create).is_ok() && !suspects.must_go_alone(create));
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
