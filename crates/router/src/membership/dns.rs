//! Follows the addresses of a name, such as a Kubernetes headless service.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use super::update::UpdateError;

const INTERVAL: Duration = Duration::from_secs(2);

pub(super) type Addresses = BTreeSet<IpAddr>;

pub(super) async fn look_up(host: String) -> io::Result<Addresses> {
    Ok(one_family(tokio::net::lookup_host((host, 0)).await?.map(|found| found.ip()).collect()))
}

/// Gives `apply` the addresses of `host` whenever they have changed. A failed look-up removes nobody,
/// since the resolver may be down while the workers are up.
pub(super) async fn follow<F: Future<Output = io::Result<Addresses>>>(
    host: String,
    look_up: impl Fn(String) -> F,
    apply: impl Fn(&Addresses) -> Result<(), UpdateError>,
) {
    let (mut applied, mut warned_of) = (None, None);
    loop {
        let complaint = match look_up(host.clone()).await {
            Ok(addresses) if applied.as_ref() == Some(&addresses) => None,
            Ok(addresses) => match apply(&addresses) {
                Ok(()) => {
                    applied = Some(addresses);
                    None
                }
                Err(error) => Some(error.to_string()),
            },
            Err(error) => Some(error.to_string()),
        };
        if complaint != warned_of
            && let Some(why) = &complaint
        {
            let name = host.as_str();
            tracing::warn!(
                name,
                why,
                "cannot follow a name's addresses; its workers stay as they are"
            );
        }
        warned_of = complaint;
        tokio::time::sleep(INTERVAL).await;
    }
}

/// A machine with an address of each family is still one worker.
fn one_family(mut addresses: Addresses) -> Addresses {
    if addresses.iter().any(IpAddr::is_ipv4) {
        addresses.retain(IpAddr::is_ipv4);
    }
    addresses
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::future::ready;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn each_change_of_addresses_is_applied_once_and_a_failed_look_up_is_none() {
        let answers: [Option<&[&str]>; 5] = [
            Some(&["127.0.0.2", "127.0.0.3", "::1"]),
            Some(&["127.0.0.3", "127.0.0.4"]),
            None,
            Some(&["127.0.0.4", "127.0.0.3"]),
            Some(&["::1"]),
        ];
        let (answers, applied) = (RefCell::new(answers.into_iter()), RefCell::new(Vec::new()));
        let look_up = |_| {
            let answer = answers.borrow_mut().next().flatten().ok_or(io::Error::other("no answer"));
            ready(answer.map(|all| one_family(all.iter().map(|ip| ip.parse().unwrap()).collect())))
        };
        let apply = |addresses: &Addresses| {
            applied.borrow_mut().push(format!("{addresses:?}"));
            Ok(())
        };
        let _ = tokio::time::timeout(10 * INTERVAL, follow("pods".into(), look_up, apply)).await;
        assert_eq!(applied.take(), ["{127.0.0.2, 127.0.0.3}", "{127.0.0.3, 127.0.0.4}", "{::1}"]);
    }
}
