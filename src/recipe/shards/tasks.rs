//! Many futures on one tokio task, each of which gets its turn.
//!
//! Tokio gives a task one budget each time that it runs. In a plain `FuturesUnordered` a busy future spends that, and
//! those after it are polled in vain, round after round.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::stream::FuturesUnordered;
use futures_util::{Stream, StreamExt};
use tokio::task::coop;

/// A stream of the outputs. It ends whenever it is empty, and goes on after a push.
pub(super) struct Tasks<F>(FuturesUnordered<Turn<F>>);

/// Polls a future until that ends, or has spent the budget. In that case it gives the future back.
struct Turn<F>(Option<Pin<Box<F>>>);

impl<F: Future> Future for Turn<F> {
    type Output = Result<F::Output, Self>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match self.0.as_mut().map_or(Poll::Pending, |work| work.as_mut().poll(context)) {
            Poll::Pending if !coop::has_budget_remaining() => Poll::Ready(Err(Self(self.0.take()))),
            poll => poll.map(Ok),
        }
    }
}

impl<F> Tasks<F> {
    pub(super) fn new() -> Self {
        Self(FuturesUnordered::new())
    }

    pub(super) fn push(&self, work: F) {
        self.0.push(Turn(Some(Box::pin(work))));
    }
}

impl<F: Future> Stream for Tasks<F> {
    type Item = F::Output;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<F::Output>> {
        loop {
            // Dropping the result gives its unit of the budget back.
            drop(ready!(coop::poll_proceed(context)));
            match ready!(self.0.poll_next_unpin(context)).transpose() {
                Ok(output) => return Poll::Ready(output),
                Err(unfinished) => self.0.push(unfinished),
            }
        }
    }
}
