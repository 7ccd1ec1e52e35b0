//! Keeping the [roster](crate::session::roster) up to date with the ensemble's configuration.

use super::Link;
use super::suspects::Shape;
use crate::session::Member;

/// It lies outside any chroot.
const CONFIGURATION: &str = "/zookeeper/config";

impl Link {
    /// Reads the configuration on each connection, and again when it changes. No caller waits for that. Never returns.
    pub(super) async fn follow_members(&self) {
        loop {
            self.connected().await;
            let follow = async {
                while self.await_other_members().await.is_some() {}
                std::future::pending::<()>().await;
            };
            self.until_reconnect(self.disconnects(), follow).await;
        }
    }

    /// Reads the configuration, and waits for it to change. `None` if this connection will not tell.
    async fn await_other_members(&self) -> Option<()> {
        let read = self.read(Shape::at(CONFIGURATION), |connection| connection.data(CONFIGURATION)).await;
        let members = read.as_ref().map_or(Vec::new(), |(text, _)| Member::parse_all(text, self.config.uses_tls()));
        // A standalone server has none, and has to restart before it can have any.
        let read = read.ok().filter(|_| !members.is_empty());
        self.roster.learn(members);
        let (_, as_read) = read?;
        let watched = self.ask_for_watch(CONFIGURATION, |connection| connection.watch_data(CONFIGURATION));
        let (stat, watch) = watched.await.ok()?;
        if stat.mzxid == as_read.mzxid { watch.await.map(drop) } else { Some(()) }
    }
}
