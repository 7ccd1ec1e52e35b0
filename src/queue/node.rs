//! Contenders' names, their order, and who waits for whom. No I/O.

use std::rc::Rc;

use crate::error::RecipeKind;
use crate::lock::reentry::Access;

/// Whose node names a lock uses, so that it can share its path with that client.
///
/// No name excludes both Curator and a default kazoo. In either dialect we wait behind both.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    /// Apache Curator's names, which go-zookeeper's lock also respects.
    #[default]
    Curator,
    /// kazoo's names, for the mutex, the read/write lock and the election.
    Kazoo,
}

impl Dialect {
    pub(crate) fn mutex(self) -> Kind {
        if self == Self::Kazoo { Kind::KazooWrite } else { Kind::Mutex }
    }

    pub(crate) fn read_write(self) -> [Kind; 2] {
        if self == Self::Kazoo { [Kind::KazooRead, Kind::KazooWrite] } else { [Kind::Read, Kind::Write] }
    }
}

/// What a contender's name says that it wants. A downgraded reader has its writer's number, and
/// sorts after it by the order of these variants.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Mutex,
    Latch,
    Write,
    KazooWrite,
    /// Any other name that ends in a sequence number. It contends only if the node is ephemeral.
    Stranger,
    /// A semaphore's permit, which Curator calls a lease.
    Permit,
    Read,
    KazooRead,
}

impl Kind {
    const KNOWN: [Self; 7] =
        [Self::Mutex, Self::Latch, Self::Write, Self::KazooWrite, Self::Permit, Self::Read, Self::KazooRead];

    /// What stands just before the number.
    fn marker(self) -> &'static str {
        match self {
            Self::Mutex | Self::Stranger => "-lock-",
            Self::Latch => "-latch-",
            Self::Permit => "-lease-",
            Self::Read => "-__READ__",
            Self::Write => "-__WRIT__",
            Self::KazooRead => "__rlock__",
            Self::KazooWrite => "__lock__",
        }
    }

    pub(super) fn is_kazoo(self) -> bool {
        matches!(self, Self::KazooRead | Self::KazooWrite)
    }

    pub(crate) fn is_reader(self) -> bool {
        matches!(self, Self::Read | Self::KazooRead)
    }

    /// How a node of this kind holds its lock. To kazoo, a mutex and a write lock are the same.
    pub(crate) fn access(self) -> Access {
        match self {
            Self::Mutex | Self::KazooWrite | Self::Stranger => Access::MUTEX,
            Self::KazooRead => Access::Shared(RecipeKind::Mutex),
            Self::Write => Access::Exclusive(RecipeKind::ReadWrite),
            Self::Read => Access::Shared(RecipeKind::ReadWrite),
            Self::Latch => Access::Exclusive(RecipeKind::Latch),
            Self::Permit => Access::Permits(1),
        }
    }

    /// Whether a read node with the same number may outlive this one.
    pub(super) fn may_downgrade(self) -> bool {
        matches!(self, Self::Write | Self::KazooWrite)
    }

    pub(super) fn waits_for(self, earlier: Self) -> bool {
        !(self.is_reader() && earlier.is_reader())
    }

    /// The recipe to use instead, if Curator's recipe for `other` would not wait for our names.
    pub(crate) fn clash(self, other: Self) -> Option<RecipeKind> {
        let recipe = |kind: Self| match kind {
            Self::Mutex | Self::Latch | Self::Read | Self::Write => Some(kind.access().recipe()),
            Self::Permit => Some(RecipeKind::ParentSemaphore),
            Self::KazooRead | Self::KazooWrite | Self::Stranger => None,
        };
        let kazoo_can_share = self.is_kazoo() && !matches!(other, Self::Latch | Self::Permit);
        recipe(other).filter(|_| recipe(self) != recipe(other) && !kazoo_can_share)
    }

    /// A name without its number. It is unique, so a node whose reply was lost can be found by it.
    /// Those that are made with one `tag` have the same first eight digits.
    pub(super) fn stem(self, tag: Option<&std::sync::OnceLock<u32>>) -> String {
        let id = crate::clock::Clock::own().uuid();
        let (first, second, third, rest) = id.as_fields();
        let id = uuid::Uuid::from_fields(tag.map_or(first, |tag| *tag.get_or_init(|| first)), second, third, rest);
        let marker = self.marker();
        if self.is_kazoo() { format!("{}{marker}", id.simple()) } else { format!("_c_{id}{marker}") }
    }

    /// Whether `head` is a stem of this kind, by Curator, go-zookeeper, kazoo or us.
    fn owns(self, head: &str) -> bool {
        let Some(id) = head.strip_suffix(self.marker()) else { return false };
        if self.is_kazoo() {
            id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit())
        } else {
            id.strip_prefix("_c_").is_some_and(|id| id.len() == 36 || id.len() == 32)
        }
    }
}

/// A contender's node. Nodes sort in queue order.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Node {
    /// Negative after the server's counter has overflowed. Such a node sorts first, as for Curator.
    pub(super) number: i32,
    pub(crate) kind: Kind,
    pub(super) name: Rc<str>,
}

impl Node {
    pub(super) fn new(kind: Kind, stem: &str, number: i32) -> Self {
        Self { number, kind, name: format!("{stem}{number:010}").into() }
    }

    /// `None` for a child that is plainly not a contender.
    pub(crate) fn parse(name: &str) -> Option<Self> {
        let head = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = name.len() - head.len();
        let known = |head: &str| Kind::KNOWN.into_iter().find(|kind| kind.owns(head)).map(|kind| (kind, head.len()));
        let (kind, start) = match (known(head), head.strip_suffix('-').and_then(known)) {
            (Some(positive), _) if digits == 10 => positive,
            (_, Some(negative)) if digits == 9 || digits == 10 => negative,
            _ if digits >= 10 => (Kind::Stranger, name.len() - 10),
            _ => return None,
        };
        Some(Self { number: name[start..].parse().ok()?, kind, name: name.into() })
    }

    /// The server's counter sticks at `i32::MAX` or goes negative, so such numbers order nothing.
    pub(super) fn is_overflowed(&self) -> bool {
        self.number < 0 || self.number == i32::MAX
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(name: &str) -> Option<(Kind, i32)> {
        Node::parse(name).map(|node| (node.kind, node.number))
    }

    #[test]
    fn names_of_other_clients_are_read() {
        let (uuid, hex) = ("0b1c2d3e-aaaa-4bbb-8ccc-012345678901", "0123456789abcdef0123456789012345");
        for (name, expected) in [
            (format!("_c_{uuid}-lock-0000000007"), (Kind::Mutex, 7)),
            (format!("_c_{hex}-lock-0000000007"), (Kind::Mutex, 7)),
            (format!("_c_{uuid}-latch-0000000007"), (Kind::Latch, 7)),
            (format!("_c_{uuid}-lease-0000000007"), (Kind::Permit, 7)),
            (format!("_c_{uuid}-__READ__0000000007"), (Kind::Read, 7)),
            (format!("_c_{uuid}-__WRIT__2147483647"), (Kind::Write, i32::MAX)),
            (format!("_c_{uuid}-lock--2147483648"), (Kind::Mutex, i32::MIN)),
            (format!("{hex}__lock__0000000007"), (Kind::KazooWrite, 7)),
            (format!("{hex}__rlock__-000000007"), (Kind::KazooRead, -7)),
            ("x-72057594037927936-0000000007".into(), (Kind::Stranger, 7)),
            ("my-lock-0000000007".into(), (Kind::Stranger, 7)),
            ("n90000000007".into(), (Kind::Stranger, 7)),
        ] {
            assert_eq!(parsed(&name), Some(expected), "{name}");
        }
        for name in ["", "0", "config", "x-1", ".meta", "lock-", "000000007", "9999999999", "é123456789"] {
            assert_eq!(parsed(name), None, "{name}");
        }
    }

    #[test]
    fn every_name_reads_back_and_sorts_by_its_number() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut node = || {
            let kind = Kind::KNOWN[random.usize(..Kind::KNOWN.len())];
            Node::new(kind, &kind.stem(None), random.i32(..) >> random.u32(..32))
        };
        for _ in 0..10_000 {
            let (a, b) = (node(), node());
            assert_eq!(Node::parse(&a.name).as_ref(), Some(&a));
            if a.number != b.number {
                assert_eq!(a < b, a.number < b.number);
            } else if a.kind.may_downgrade() && b.kind.is_reader() {
                assert!(a < b);
            }
        }
    }

    #[test]
    fn our_order_is_curators_order() {
        let mut random = fastrand::Rng::with_seed(4);
        let mut nodes: Vec<_> =
            (0..500).map(|_| Node::new(Kind::Mutex, &Kind::Mutex.stem(None), random.i32(0..))).collect();
        nodes.sort();
        assert!(nodes.is_sorted_by_key(|node| node.name.rsplit("lock-").next().map(str::to_owned)));
    }

    #[test]
    fn a_damaged_name_is_ignored_or_keeps_its_last_digits() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..50_000 {
            let kind = Kind::KNOWN[random.usize(..Kind::KNOWN.len())];
            let mut name: Vec<char> = Node::new(kind, &kind.stem(None), random.i32(..)).name.chars().collect();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..name.len());
                name.splice(at..at + random.usize(..2), random.choice(['-', '7', '_', 'é', '+']));
            }
            let name = String::from_iter(name);
            if let Some(node) = Node::parse(&name) {
                assert!(name.ends_with(&format!("{:010}", node.number)) || node.number <= 0, "{name}");
            }
        }
    }

    #[test]
    fn only_recipes_that_would_not_wait_for_us_clash() {
        use Kind::*;
        for (ours, theirs) in [(Mutex, Latch), (Latch, Mutex), (Mutex, Read), (Write, Mutex), (KazooWrite, Latch)] {
            assert!(ours.clash(theirs).is_some(), "{ours:?} after {theirs:?}");
        }
        for (ours, theirs) in
            [(Mutex, Mutex), (Read, Write), (Mutex, KazooRead), (KazooWrite, Mutex), (Latch, Stranger)]
        {
            assert_eq!(ours.clash(theirs), None, "{ours:?} after {theirs:?}");
        }
    }
}
