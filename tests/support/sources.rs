//! Looking at the errors behind an error.

use std::error::Error;

/// All that a program could print of `error` and of its chain of sources.
pub fn in_full(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).map(|error| format!("{error} {error:?}\n")).collect()
}

/// The source of the error in `outcome`, which must be a `T`.
#[track_caller]
pub fn source<T: Error + 'static>(outcome: &Result<impl Sized, zklock::Error>) -> &T {
    let Err(error) = outcome else { panic!("there is no error") };
    let Some(source) = error.source().and_then(|source| source.downcast_ref()) else { panic!("{}", in_full(error)) };
    source
}
