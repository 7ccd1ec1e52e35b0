//! SASL DIGEST-MD5, and the plain digest scheme.

use zklock::{Error, Locker};

use crate::rig::*;

#[tokio::test]
async fn a_sasl_login_still_counts_after_a_reconnect_and_a_new_session() {
    survives_renewal(private().sasl("ann", "hunter2"), SERVER.addr(), "/sasl-renewal").await;
}

#[tokio::test]
async fn a_digest_still_counts_after_a_reconnect_and_a_new_session() {
    survives_renewal(private().digest("ann", "hunter2"), SERVER.addr(), "/digest-renewal").await;
}

#[tokio::test]
async fn a_wrong_or_missing_login_is_named_without_waiting_for_the_timeout() {
    for servers in [SERVER.connect_string(), STRICT.connect_string()] {
        refused(patient().sasl("ann", "wrong"), &servers, "rejected the credentials").await;
        refused(patient().sasl("nobody", "wrong"), &servers, "rejected the credentials").await;
    }
    refused(patient(), &STRICT.connect_string(), "requires some").await;
}

#[test]
fn a_bad_user_is_refused_and_the_password_is_never_shown() {
    for user in ["", "a\"b", "a\\", &"a".repeat(2000)] {
        let builder = Locker::builder().sasl(user, "hunter2");
        assert!(!format!("{builder:?}").contains("hunter2"));
        assert_err!(builder.connect_lazy("127.0.0.1:1"), Error::InvalidInput { what, .. } if what == "SASL user");
    }
}
