//! Finding a server while the lease runs, and what the session finds there.

use std::time::Duration;

use zklock::Locker;
use zklock::sim::rig::play;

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
            let client = scene.client_at(&[9], Locker::builder()).await;
            holders.push(client.mutex(&format!("/{index}")).unwrap().lock().await.unwrap());
        }
        scene.freeze(scene.a_follower());
        scene.wait(30).await;
        assert_eq!(holders.iter().filter(|holder| holder.check().is_err()).count(), 0);
    });
}

#[test]
fn a_term_that_a_restore_undoes_before_its_grant_is_not_granted() {
    play(async |scene| {
        let client = scene.client().await;
        let (controller, session) = (client.controller(1).unwrap(), client.session_id());
        let first = controller.campaign().await.unwrap();
        let restore = scene.back_up();
        first.resign().await.unwrap();
        // Its bid lands, but writes this slow prove no lease.
        scene.slow_disks(Duration::from_secs(7));
        let second = scene.start(async move { controller.campaign().await.unwrap() }).await;
        scene.wait(90).await;
        assert!(second.waits() && scene.queue("/").iter().any(|node| node.ends_with("/controller")));
        // The copy has a node of the same session and name, from the first term.
        scene.slow_disks(Duration::ZERO);
        restore();
        let term = second.output().await;
        scene.wait(30).await;
        term.check().unwrap();
        assert_eq!((term.epoch(), client.session_id()), (2, session));
    });
}

#[test]
fn an_earlier_term_that_a_restore_brings_back_goes_when_a_resignation_is_in_doubt() {
    play(async |scene| {
        let client = scene.client().await;
        let (controller, session) = (client.controller(1).unwrap(), client.session_id());
        let first = controller.campaign().await.unwrap();
        let restore = scene.back_up();
        first.resign().await.unwrap();
        let second = controller.campaign().await.unwrap();
        client.hold_replies(true);
        let resigning = scene.start(second.resign()).await;
        client.cut(true);
        restore();
        client.hold_replies(false);
        client.cut(false);
        resigning.output().await.unwrap();
        scene.wait(5).await;
        assert_eq!((controller.campaign().await.unwrap().epoch(), client.session_id()), (2, session));
    });
}

#[test]
fn a_lost_term_that_a_second_restore_brings_back_goes_with_its_guard() {
    play(async |scene| {
        let client = scene.client().await;
        let (controller, session, undo) = (client.controller(1).unwrap(), client.session_id(), scene.back_up());
        let term = controller.campaign().await.unwrap();
        for restore in [undo, scene.back_up()] {
            restore();
            scene.wait(5).await;
            term.check().unwrap_err();
        }
        drop(term);
        assert_eq!((controller.campaign().await.unwrap().epoch(), client.session_id()), (2, session));
    });
}

#[test]
fn a_term_from_before_a_restore_does_not_end_a_later_one_of_the_same_epoch() {
    play(async |scene| {
        let (old, new) = (scene.client().await.controller(1).unwrap(), scene.client().await.controller(2).unwrap());
        let first = old.campaign().await.unwrap();
        let restore = scene.back_up();
        first.resign().await.unwrap();
        let lost = old.campaign().await.unwrap();
        restore();
        scene.wait(5).await;
        scene.delete(&["/controller"]);
        let term = new.campaign().await.unwrap();
        assert_eq!(term.epoch(), lost.epoch());
        drop(lost);
        scene.wait(5).await;
        term.check().unwrap();
    });
}

#[test]
fn after_a_reconnect_only_the_latest_term_of_a_session_frees_its_seat() {
    play(async |scene| {
        let client = scene.client().await;
        let controller = client.controller(1).unwrap();
        let mut lost = Vec::new();
        for _ in 0..2 {
            lost.push(controller.campaign().await.unwrap());
            scene.delete(&["/controller"]);
            scene.wait(1).await;
        }
        let term = controller.campaign().await.unwrap();
        client.cut(true);
        scene.wait(1).await;
        client.cut(false);
        drop(lost.pop());
        scene.wait(5).await;
        term.check().unwrap();
        term.resign().await.unwrap();
        assert!(!scene.queue("/").iter().any(|node| node.ends_with("/controller")));
    });
}
