//! A locker's removal of its idle locker nodes, over minutes of virtual time.

use zklock::sim::rig::{Client, play};

async fn use_keys(client: &Client, parent: &str, count: usize) {
    for key in 0..count {
        client.mutex(&format!("{parent}/{key}")).unwrap().lock().await.unwrap().unlock().await.unwrap();
    }
}

#[test]
fn nodes_go_after_an_idle_minute_and_the_last_sixteen_never() {
    play(async |scene| {
        let client = scene.client().await;
        use_keys(&client, "/old/er", 5).await;
        use_keys(&client, "/last", 16).await;
        scene.wait(55).await;
        assert_eq!(scene.queue("/old/er").len(), 5);
        scene.wait(10).await;
        assert_eq!(client.children("/").await.unwrap(), ["last", "zookeeper"]);
        scene.wait(1000).await;
        assert_eq!(scene.queue("/last").len(), 16);
    });
}

#[test]
fn more_than_sixteen_locks_in_steady_use_keep_their_nodes() {
    play(async |scene| {
        let client = scene.client().await;
        use_keys(&client, "/keys", 20).await;
        let first = client.exists("/keys/0").await.unwrap();
        for _ in 0..4 {
            scene.wait(50).await;
            use_keys(&client, "/keys", 20).await;
        }
        assert_eq!(client.exists("/keys/0").await.unwrap(), first);
    });
}

#[test]
fn a_node_that_a_client_of_another_kind_holds_for_minutes_goes_afterwards() {
    play(async |scene| {
        let (client, other) =
            (scene.client().await, scene.client_with(zklock::Locker::builder().container_parents(true)).await);
        use_keys(&client, "/held", 1).await;
        use_keys(&client, "/last", 16).await;
        let guard = other.mutex("/held/0").unwrap().lock().await.unwrap();
        scene.wait(200).await;
        guard.unlock().await.unwrap();
        scene.wait(65).await;
        assert_eq!(client.children("/").await.unwrap(), ["last", "zookeeper"]);
    });
}

#[test]
fn nodes_that_come_due_during_an_outage_go_in_the_next_session() {
    play(async |scene| {
        let client = scene.client().await;
        use_keys(&client, "/old", 5).await;
        use_keys(&client, "/last", 16).await;
        scene.wait(50).await;
        client.cut(true);
        scene.wait(100).await;
        client.lose_next_reply();
        client.cut(false);
        scene.wait(20).await;
        assert_eq!(client.children("/").await.unwrap(), ["last", "zookeeper"]);
    });
}

#[test]
fn a_keys_parent_waits_for_a_lock_under_it_that_is_held_for_long() {
    play(async |scene| {
        let (client, mut sessions) = (scene.client().await, Vec::new());
        for user in 0..20 {
            sessions.push(client.mutex(&format!("/users/{user}/session")).unwrap().lock().await.unwrap());
            use_keys(&client, &format!("/users/{user}"), 1).await;
        }
        scene.wait(700).await;
        drop(sessions);
        scene.settle().await;
        use_keys(&client, "/last", 16).await;
        scene.wait(65).await;
        assert_eq!(scene.queue("/users"), [""; 0]);
    });
}
