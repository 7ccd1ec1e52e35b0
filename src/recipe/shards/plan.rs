//! Which member is to ask for which shards, how that is stored, and how it follows the members. No I/O.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::MOST_SHARDS;
use crate::error::{Cause, Error};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Plan {
    pub(super) count: u32,
    /// Each member's shards in order, by its name. No shard stands twice.
    pub(super) shares: BTreeMap<String, Vec<u32>>,
}

/// As it is stored: each member's runs of shards, each from its first to its last.
type Runs = BTreeMap<String, Vec<(u32, u32)>>;

impl Plan {
    pub(super) fn empty(count: u32) -> Self {
        Self { count, shares: BTreeMap::new() }
    }

    /// The plan for `members` that is even to within one shard, and moves as few as that allows.
    pub(super) fn for_members(&self, members: &[String]) -> Self {
        let share = |name: &String| self.shares.get(name).cloned().unwrap_or_default();
        let mut shares = Vec::from_iter(members.iter().map(|name| (name.clone(), share(name))));
        // An odd shard saves a move only with a member that has more than the even share already.
        shares.sort_by_key(|(_, share)| Reverse(share.len()));
        let (count, size) = (self.count as usize, shares.len().max(1));
        let quota = |rank: usize| count / size + usize::from(rank < count % size);

        let mut is_free = vec![true; count];
        for (rank, (_, share)) in shares.iter_mut().enumerate() {
            share.truncate(quota(rank));
            share.iter().for_each(|shard| is_free[*shard as usize] = false);
        }
        let mut free = (0..self.count).filter(|shard| is_free[*shard as usize]);
        for (rank, (_, share)) in shares.iter_mut().enumerate() {
            share.extend(free.by_ref().take(quota(rank) - share.len()));
            share.sort_unstable();
        }
        Self { count: self.count, shares: shares.into_iter().collect() }
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let runs =
            |share: &[u32]| Vec::from_iter(share.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run[run.len() - 1])));
        let members = Runs::from_iter(self.shares.iter().map(|(name, share)| (name.clone(), runs(share))));
        json!({ "count": self.count, "members": members }).to_string().into()
    }

    /// `path` is for the error.
    pub(crate) fn parse(path: &str, data: &[u8]) -> Result<Self, Error> {
        let flaw = |what: &str| {
            format!("it should be the plan of a group of shards, but {what}; delete it to have it made anew")
        };
        let stored: Value = serde_json::from_slice(data)
            .map_err(|error| Error::bad_data(path, Cause::new(flaw("is not JSON"), error)))?;
        let count = stored["count"].as_u64().filter(|count| (1..=MOST_SHARDS.into()).contains(count));
        let members = serde_json::from_value::<Runs>(stored["members"].clone()).ok();
        let Some((count, members)) = count.zip(members) else {
            return Err(Error::bad_data(path, flaw("lacks a valid count or members")));
        };

        let (mut plan, mut is_free) = (Self::empty(count as u32), vec![true; count as usize]);
        for (name, runs) in members {
            let take = |shard: u32| is_free.get_mut(shard as usize).is_some_and(std::mem::take).then_some(shard);
            let share: Option<Vec<u32>> = runs.into_iter().flat_map(|(first, last)| first..=last).map(take).collect();
            let mut share =
                share.ok_or_else(|| Error::bad_data(path, flaw("names a shard twice, or one past its count")))?;
            share.sort_unstable();
            plan.shares.insert(name, share);
        }
        Ok(plan)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owners(plan: &Plan) -> Vec<Option<&String>> {
        let owner = |shard| plan.shares.iter().find(|(_, share)| share.contains(&shard)).map(|(name, _)| name);
        (0..plan.count).map(owner).collect()
    }

    fn moves(from: &[Option<&String>], to: &[Option<&String>]) -> usize {
        from.iter().zip(to).filter(|(from, to)| from != to).count()
    }

    fn is_even(owners: &[Option<&String>], members: &[String]) -> bool {
        let sizes = members.iter().map(|name| owners.iter().filter(|owner| **owner == Some(name)).count());
        sizes.clone().sum::<usize>() == owners.len() && sizes.clone().max() <= sizes.min().map(|least| least + 1)
    }

    fn names(numbers: impl IntoIterator<Item = usize>) -> Vec<String> {
        numbers.into_iter().map(|number| format!("m{number}")).collect()
    }

    #[test]
    fn no_even_plan_moves_fewer_than_the_planners_from_any_stored_one() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..400 {
            let mut old = Plan::empty(random.u32(1..=7));
            let (all, crowd) = (names(0..5), random.usize(1..=6));
            for shard in 0..old.count {
                all.get(random.usize(..crowd))
                    .inspect(|name| old.shares.entry(name.to_string()).or_default().push(shard));
            }
            let size = random.usize(1..=4);
            let members = names(random.choose_multiple(0..5, size));
            let (new, before) = (old.for_members(&members), owners(&old));

            let digit = |code: usize, shard: u32| Some(&members[code / size.pow(shard) % size]);
            let every_plan =
                (0..size.pow(old.count)).map(|code| Vec::from_iter((0..old.count).map(|shard| digit(code, shard))));
            let fewest = every_plan.filter(|plan| is_even(plan, &members)).map(|plan| moves(&before, &plan)).min();
            assert!(is_even(&owners(&new), &members), "{old:?} became {new:?}");
            assert_eq!(Some(moves(&before, &owners(&new))), fewest, "{old:?} became {new:?}");
            assert_eq!(new.for_members(&members), new);
            assert_eq!(Plan::parse("/plan", &new.to_bytes()), Ok(new));
        }
    }

    #[test]
    fn the_most_scattered_plan_of_ten_thousand_members_fits_a_node() {
        let mut plan = Plan::empty(MOST_SHARDS);
        (0..MOST_SHARDS)
            .for_each(|shard| plan.shares.entry(format!("{:036}", shard % 10_000)).or_default().push(shard));
        assert!(plan.to_bytes().len() < 700_000);
        assert_eq!(plan.for_members(&[]), Plan::empty(MOST_SHARDS));
    }

    #[test]
    fn the_stored_form_is_fixed_and_anything_else_is_refused() {
        let stored = r#"{"count":5,"members":{"a":[[0,1],[4,4]],"b":[[2,3]],"c":[]}}"#;
        let plan = Plan::parse("/plan", stored.as_bytes()).unwrap();
        assert_eq!((&plan.shares["a"][..], plan.to_bytes()), (&[0, 1, 4][..], stored.into()));
        for data in [
            "",
            "[]",
            "secret",
            r#"{"count":0,"members":{}}"#,
            r#"{"count":4294967297,"members":{}}"#,
            r#"{"count":2}"#,
            r#"{"count":2,"members":"secret"}"#,
            r#"{"count":2,"members":{"a":[[0,4294967295]]}}"#,
            r#"{"count":2,"members":{"a":[[0,1]],"b":[[1,1]]}}"#,
        ] {
            let refusal = Plan::parse("/plan", data.as_bytes()).unwrap_err();
            assert!(matches!(refusal, Error::BadData { .. }) && !format!("{refusal:?}").contains("secret"), "{data}");
        }
    }
}
