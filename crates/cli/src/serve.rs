//! `warmlane serve`: the router, from its start through reloads to a gentle end.

use std::pin::pin;

use anyhow::Context;
use futures_util::FutureExt;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::sleep;
use tracing::level_filters::LevelFilter;

use crate::config::{Loaded, Record, Sources};
use crate::ports::{Ports, max_connections_for_fd_limit};
use crate::reload::Reloader;
use crate::{logging, memory};

pub(crate) fn run(sources: &Sources) -> anyhow::Result<()> {
    let loaded = sources.load()?;
    logging::to_stderr(loaded.settings.log_format, LevelFilter::INFO)?;
    for warning in &loaded.warnings {
        tracing::warn!("{warning}");
    }
    crate::block_on(loaded.settings.threads, serve(sources, &loaded))
}

async fn serve(sources: &Sources, loaded: &Loaded) -> anyhow::Result<()> {
    let settings = &loaded.settings;
    let (mut stop_signals, mut hangup) = (StopSignals::new()?, signal(SignalKind::hangup())?);
    let mut limits = settings.limits();
    limits.max_connections =
        max_connections_for_fd_limit(limits.max_connections, settings.threads());
    let ports = Ports::bind(settings.listen, settings.admin_listen, settings.threads())?;
    let (public, admin) = ports.addresses()?;
    let mut builder = settings.router()?.limits(limits);
    if let Some(context) = logging::trace_context() {
        builder = builder.trace_context(context);
    }
    let recorder = settings.record.open()?;
    if let Some(recorder) = &recorder {
        builder = builder.observer(recorder.clone());
    }
    let router = builder.start().context("worker")?;
    let mut starting = pin!(memory::purge_at_once_until(router.ready()).fuse());
    #[cfg(feature = "kube")]
    let discovery = settings.kube.follow(&router).await?;
    #[cfg(not(feature = "kube"))]
    let discovery = None::<()>;
    router.set_awaits_listing(discovery.is_some());
    let first_listing = async {
        #[cfg(feature = "kube")]
        if let Some(discovery) = &discovery {
            discovery.listed().await;
        }
    };
    let mut first_listing = pin!(first_listing.fuse());
    let (close_port, port_closing) = oneshot::channel::<()>();
    let stop = port_closing.map(drop).shared();
    #[cfg(feature = "picker")]
    let picker = settings.picker.start(&router, stop.clone())?;
    #[cfg(not(feature = "picker"))]
    let picker = async {};
    tracing::info!(%public, %admin, policy = settings.routing.policy, "listening");
    if settings.workers().next().is_none() && discovery.is_none() {
        tracing::warn!("there are no workers yet; give --worker URL, or POST to /admin/workers");
    }

    // Accepting runs as a task, so that a reload does not hold it up.
    let mut serving = pin!(tokio::spawn(ports.serve(&router, stop, picker)));
    let mut reloader = Reloader::new(sources, loaded);
    loop {
        tokio::select! {
            ended = &mut serving => return Ok(ended?),
            () = &mut starting => {}
            () = &mut first_listing => router.set_awaits_listing(false),
            _ = hangup.recv() => reloader.reload(&router),
            () = stop_signals.next() => break,
        }
    }

    tracing::info!("shutting down once the requests in progress have ended");
    router.begin_closing();
    let wind_down = async {
        sleep(settings.bounds.shutdown_delay).await;
        drop(close_port);
        tokio::time::timeout(settings.bounds.shutdown_timeout, serving).await
    };
    tokio::select! {
        ended = wind_down => match ended {
            Ok(ended) => ended?,
            Err(_) => tracing::warn!("shutdown-timeout has passed; the last requests are cut off"),
        },
        () = stop_signals.next() => tracing::warn!("asked again; the last requests are cut off"),
    }
    router.save().await;
    if let Some(recorder) = recorder {
        Record::finish(recorder).await;
    }
    Ok(())
}

/// SIGTERM and Ctrl-C.
pub(crate) struct StopSignals([Signal; 2]);

impl StopSignals {
    pub(crate) fn new() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub(crate) async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
