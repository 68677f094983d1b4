//! Passwords, tokens, TLS and subjects.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use warmlane_rig::{Binary, Router, until};

use crate::acquainted;
use crate::nats::Nats;

const SECRET: &str = "open@sesame";
const ENCODED: &str = "open%40sesame";

pub(crate) async fn check(binary: &Binary) -> Result<()> {
    let start = async |url: &str, flags: &[&str]| {
        let mut serve = binary.command("serve");
        Router::start(serve.args(["--replica-sync", url]).args(flags).env("RUST_LOG", "trace"))
            .await
    };
    let with_login = |nats: &Nats, login: &str| nats.url().replace("//", &format!("//{login}@"));

    let nats = Nats::start(None, &["--user", "me", "--pass", SECRET]).await?;
    let url = with_login(&nats, &format!("me:{ENCODED}"));
    let mut elsewhere = start(&url, &["--replica-subject", "other"]).await?;
    elsewhere.process_mut().line_with("connected to NATS").await?;
    let mut routers = vec![start(&url, &[]).await?, start(&url, &[]).await?];
    acquainted(&[&routers[0], &routers[1]]).await?;
    ensure!(elsewhere.metric("warmlane_replica_peers").await? == 0.0, "subjects are mixed up");
    routers.push(start(&with_login(&nats, "me:wrong-sesame"), &[]).await?);
    refused(&mut routers[2], "authorization").await?;

    let nats = Nats::start(None, &["--auth", SECRET]).await?;
    routers.push(start(&with_login(&nats, ENCODED), &[]).await?);
    routers.push(start(&nats.url(), &["--replica-token", SECRET]).await?);
    acquainted(&[&routers[3], &routers[4]]).await?;

    let folder = tempfile::tempdir()?;
    let [certificate, key] = make_certificate(folder.path())?;
    let tls =
        ["--tlsverify", "--tlscert", &certificate, "--tlskey", &key, "--tlscacert", &certificate];
    let nats = Nats::start(None, &tls).await?;
    let url = nats.url().replace("nats:", "tls:");
    let flags =
        ["--replica-ca", &certificate, "--replica-cert", &certificate, "--replica-key", &key];
    routers.extend([start(&url, &flags).await?, start(&url, &flags).await?]);
    acquainted(&[&routers[5], &routers[6]]).await?;
    refused(&mut start(&url, &[]).await?, "certificate").await?;

    for router in &mut routers {
        router.process_mut().terminate().await?;
        ensure!(!router.process().log()?.contains("sesame"), "a secret is in the log");
    }
    println!("a password, a token and mutual TLS let routers meet, and no secret was logged");
    Ok(())
}

async fn refused(router: &mut Router, reason: &str) -> Result<()> {
    let warning = router.process_mut().line_with("no connection to NATS").await?;
    ensure!(warning.contains(reason), "the warning does not say {reason:?}: {warning}");
    let down = async || Ok(router.metric("warmlane_replica_connected").await? == 0.0);
    until("the gauge shows no connection", down).await.map(drop)
}

/// A certificate for 127.0.0.1 that vouches for itself, and its key.
fn make_certificate(folder: &Path) -> Result<[String; 2]> {
    let [certificate, key] = ["cert.pem", "key.pem"].map(|n| folder.join(n).display().to_string());
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 \
        -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    let mut openssl = Command::new("openssl");
    openssl.args(arguments.split(' ')).args(["-out", &certificate, "-keyout", &key]);
    let made = openssl.output().context("CANNOT RUN: openssl")?;
    ensure!(made.status.success(), "openssl: {}", String::from_utf8_lossy(&made.stderr));
    Ok([certificate, key])
}
