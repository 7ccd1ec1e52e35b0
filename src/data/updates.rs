//! What every observer returns.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::stream::{BoxStream, Stream, StreamExt};

/// A [`Stream`] of the states of something, or of events. The call that returns it says when it has an item,
/// and when it ends. Waiting for an item is cancel safe.
#[must_use = "a stream does nothing unless it is read"]
pub struct Updates<T>(BoxStream<'static, T>);

impl<T> Updates<T> {
    pub(crate) fn new(stream: impl Stream<Item = T> + Send + 'static) -> Self {
        Self(stream.fuse().boxed())
    }
}

impl<T> Stream for Updates<T> {
    type Item = T;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T>> {
        self.0.poll_next_unpin(context)
    }
}

impl<T> fmt::Debug for Updates<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Updates")
    }
}
