//! A sorted map that is small when it has one entry or none, as most of a line's maps do.
//!
//! A `BTreeMap` takes room for eleven at once. Members come at the back and mostly go at the front,
//! and both are quick here.

use std::collections::VecDeque;

#[derive(Debug, PartialEq, Eq)]
#[allow(clippy::box_collection, reason = "an empty map then takes one word")]
pub(super) struct SortedMap<K, V>(Option<Box<VecDeque<(K, V)>>>);

impl<K, V> Default for SortedMap<K, V> {
    fn default() -> Self {
        Self(None)
    }
}

impl<K: Ord, V> SortedMap<K, V> {
    /// Where `key` is, or else where it would go.
    fn find(&self, key: &K) -> Result<usize, usize> {
        self.0.as_ref().ok_or(0usize)?.binary_search_by(|(other, _)| other.cmp(key))
    }

    /// How many keys are less than `key`.
    pub(super) fn count_before(&self, key: &K) -> usize {
        self.find(key).unwrap_or_else(|index| index)
    }

    /// The least key that is greater than `key`, or with `None` the least of all.
    pub(super) fn next_after(&self, key: Option<&K>) -> Option<&K> {
        let index = key.map_or(0, |key| self.find(key).map_or_else(|index| index, |index| index + 1));
        Some(&self.0.as_ref()?.get(index)?.0)
    }

    pub(super) fn get(&self, key: &K) -> Option<&V> {
        Some(&self.0.as_ref()?[self.find(key).ok()?].1)
    }

    pub(super) fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let index = self.find(key).ok()?;
        Some(&mut self.0.as_mut()?[index].1)
    }

    pub(super) fn contains_key(&self, key: &K) -> bool {
        self.find(key).is_ok()
    }

    pub(super) fn insert(&mut self, key: K, value: V) {
        let (found, entries) = (self.find(&key), self.0.get_or_insert_with(|| VecDeque::with_capacity(1).into()));
        match found {
            Ok(index) => entries[index].1 = value,
            Err(index) => entries.insert(index, (key, value)),
        }
    }

    pub(super) fn remove(&mut self, key: &K) -> Option<V> {
        let (index, entries) = (self.find(key).ok()?, self.0.as_mut()?);
        let (_, value) = entries.remove(index)?;
        if entries.is_empty() {
            self.0 = None;
        } else if entries.len() <= entries.capacity() / 8 {
            entries.shrink_to_fit();
        }
        Some(value)
    }

    /// Inserts the entry if `present`, and otherwise removes its key.
    pub(super) fn set(&mut self, key: &K, value: V, present: bool)
    where
        K: Clone,
    {
        if present { self.insert(key.clone(), value) } else { drop(self.remove(key)) }
    }

    pub(super) fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |entries| entries.len())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = (&K, &V)> {
        self.0.as_deref().into_iter().flatten().map(|(key, value)| (key, value))
    }

    pub(super) fn keys(&self) -> impl DoubleEndedIterator<Item = &K> {
        self.iter().map(|(key, _)| key)
    }

    pub(super) fn first(&self) -> Option<&K> {
        self.keys().next()
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &V> {
        self.iter().map(|(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_behaves_as_a_b_tree() {
        let (mut random, mut map, mut tree) = (fastrand::Rng::with_seed(7), SortedMap::default(), BTreeMap::new());
        for step in 0..5000 {
            let key = random.u8(..40);
            if random.usize(..5000) > step {
                map.insert(key, step);
                tree.insert(key, step);
            } else {
                assert_eq!(map.remove(&key), tree.remove(&key));
            }
            assert!(map.iter().eq(&tree) && map.count_before(&key) == tree.range(..key).count());
            assert_eq!(map.next_after(Some(&key)), tree.range(key + 1..).next().map(|(next, _)| next));
        }
    }
}
