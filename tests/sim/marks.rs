//! The marks in the library's sources, and how many runs have reached each.

use std::collections::BTreeMap;
use std::path::Path;

/// Each mark's words, with the number of `runs` that have it.
///
/// # Panics
///
/// If two marks have the same words, or a run has reached one that was not found in the sources.
pub(crate) fn tally(runs: impl Iterator<Item: IntoIterator<Item = &'static str>>) -> BTreeMap<String, usize> {
    let mut marks = BTreeMap::new();
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &mut marks);
    for words in runs.flatten() {
        *marks.get_mut(words).unwrap_or_else(|| panic!("the sources have no mark {words:?}")) += 1;
    }
    marks
}

fn read(path: &Path, marks: &mut BTreeMap<String, usize>) {
    if let Ok(entries) = path.read_dir() {
        return entries.for_each(|entry| read(&entry.expect("the sources can be listed").path(), marks));
    }
    for rest in std::fs::read_to_string(path).expect("the sources are text").split("mark!(").skip(1) {
        let words = rest.split('"').nth(1).expect("a mark has words");
        assert!(marks.insert(words.into(), 0).is_none(), "two marks say {words:?}");
    }
}
