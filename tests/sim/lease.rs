//! What may renew a lease. Random runs miss a mistake here unless it is large enough to let a rival in.

use zklock::Error;
use zklock::sim::rig::play;

/// A leader that is cut off still answers reads and syncs, while the others may elect a new one.
#[test]
fn answers_that_need_no_quorum_do_not_renew_it() {
    play(async |scene| {
        let client = scene.client().await;
        while !client.is_on_leader() {
            client.cut(true);
            client.cut(false);
            scene.settle().await;
        }
        let guard = client.mutex("/a").unwrap().lock().await.unwrap();
        scene.split_servers();
        scene.settle().await;

        let before = guard.valid_for();
        // This takes a sync and some reads.
        assert_eq!(client.participants("/a").await.unwrap().len(), 1);
        assert!(guard.valid_for() <= before, "it grew from {before:?} to {:?}", guard.valid_for());

        // Nor do heartbeats. Half the session timeout has then passed since the last write.
        scene.wait(9).await;
        assert!(matches!(guard.check(), Err(Error::Lost { .. })), "{:?} is left", guard.valid_for());
    });
}
