//! Counts the library's warnings of refused clean-ups.

use parking_lot::Mutex;
use tracing::{Event, Level, Metadata, Subscriber, span};

static SEEN: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// How many so far contain `text`. The first call starts the counting.
pub(crate) fn count(text: &str) -> usize {
    let _ = tracing::subscriber::set_global_default(Counter);
    SEEN.lock().iter().filter(|warning| warning.contains(text)).count()
}

struct Counter;

impl Subscriber for Counter {
    fn enabled(&self, about: &Metadata<'_>) -> bool {
        about.target() == "zklock::store::backend" && *about.level() == Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        SEEN.lock().push(format!("{event:?}"));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
