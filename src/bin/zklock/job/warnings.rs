//! Shows the library's warnings that it cannot detect deadlocks, or may not clean up. Nothing else would show those.

use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::text::say;

pub(super) fn show_on_stderr() {
    let _ = tracing::subscriber::set_global_default(Warnings);
}

struct Warnings;

impl Subscriber for Warnings {
    fn enabled(&self, about: &Metadata<'_>) -> bool {
        ["zklock::queue::deadlock::detector", "zklock::store::backend"].contains(&about.target())
            && *about.level() == Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        let mut parts = vec!["warning".to_owned()];
        event.record(&mut |_: &Field, value: &dyn std::fmt::Debug| parts.push(format!("{value:?}")));
        say(parts.join(": "));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
