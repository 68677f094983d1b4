//! NATS settings.

use warmlane_replica::{ConfigError, NatsConfig};

#[test]
fn urls_are_read_and_their_secrets_are_not_shown() {
    for (urls, shown) in [
        ("nats://a", "nats://a"),
        ("nats://me:hunter2@a:1/", "nats://a:1"),
        ("tls://hunter2@[::1]:1, tls://b:2", "tls://[::1]:1,tls://b:2"),
        ("nats://me:1/hunter2@#@a:1", "nats://a:1"),
        ("nats://me:hunter%32@a,nats://me:hunter2@b", "nats://a,nats://b"),
    ] {
        let debug = format!("{:?}", NatsConfig::new(urls).unwrap());
        assert!(debug.contains(&format!("{shown:?}")) && !debug.contains("hunter"), "{debug}");
    }
}

#[test]
fn what_cannot_work_is_refused() {
    for urls in ["", "a:4222", "http://a", "nats://", "nats://a:port", "nats://me:12,34@a"] {
        assert_eq!(NatsConfig::new(urls).unwrap_err(), ConfigError::Url, "{urls}");
    }
    let config = || NatsConfig::new("nats://token@a").unwrap();
    assert_eq!(config().with_credentials_file("a.creds").unwrap_err(), ConfigError::TwoLogins);
    for subject in ["", "a b", "a.*", "a..b", ">", "a."] {
        assert_eq!(config().with_subject(subject).unwrap_err(), ConfigError::Subject);
    }
    assert!(config().with_subject("prod.eu-1").is_ok());
}
