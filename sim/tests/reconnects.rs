//! Finding a server while the lease runs. Any address may be dead, so no try may take long.

use std::time::Duration;

use zklock_sim::{Locker, play};

#[test]
fn a_holder_outlasts_an_election_in_which_one_address_is_silent() {
    play(async |scene| {
        let mut holders = Vec::new();
        for index in 0..12 {
            holders.push(scene.client().await.mutex(&format!("/{index}")).unwrap().lock().await.unwrap());
        }
        scene.freeze(0);
        scene.stop_others_for(0, Duration::from_secs(6)).await;
        scene.wait(30).await;
        assert_eq!(holders.iter().filter(|holder| holder.check().is_err()).count(), 0);
    });
}

#[test]
fn holders_get_past_a_frozen_member_behind_a_balanced_address() {
    play(async |scene| {
        let mut holders = Vec::new();
        for index in 0..12 {
            let client = scene.client_at("zk:9", Locker::builder()).await;
            holders.push(client.mutex(&format!("/{index}")).unwrap().lock().await.unwrap());
        }
        scene.freeze(scene.a_follower());
        scene.wait(30).await;
        assert_eq!(holders.iter().filter(|holder| holder.check().is_err()).count(), 0);
    });
}
