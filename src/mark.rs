//! Marks on the rare branches that guard a promise. `make sim` fails if its runs never reach one.
//!
//! It finds the marks by reading the sources, so there is no list to keep.

/// Notes that this line has been reached, and that the condition held if there is one. No two marks have the same words.
macro_rules! mark {
    ($words:literal $(, $condition:expr)?) => {{
        #[cfg(feature = "sim")]
        if true $(&& $condition)? {
            crate::mark::reach($words);
        }
    }};
}

#[cfg(feature = "sim")]
pub use recorder::*;

#[cfg(feature = "sim")]
mod recorder {
    use std::cell::RefCell;
    use std::collections::BTreeSet;

    thread_local! {
        static REACHED: RefCell<Option<BTreeSet<&'static str>>> = const { RefCell::new(None) };
    }

    pub(crate) fn reach(words: &'static str) {
        // The thread may be ending.
        let _ = REACHED.try_with(|reached| reached.borrow_mut().as_mut().map(|reached| reached.insert(words)));
    }

    /// Runs `work`, and also returns the marks that it has reached on this thread.
    pub fn record_marks<T>(work: impl FnOnce() -> T) -> (T, BTreeSet<&'static str>) {
        REACHED.set(Some(BTreeSet::new()));
        (work(), REACHED.take().unwrap_or_default())
    }
}
