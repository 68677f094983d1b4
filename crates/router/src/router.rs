//! The running router, and its two ports.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use warmlane_fleet::{Report, WorkerSpec};
use warmlane_frontend::{Access, ApiConfig, Chooser, Cores, Frontend, Limits, Tenant, axum, serve};
use warmlane_observe::Observer;

use crate::membership::{Membership, SourceId, Update, UpdateError, WorkerSource};
use crate::services::Services;

const MAX_ADMIN_CONNECTIONS: usize = 128;
const READY_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The tenants' queue classes, for the pools that are yet to be made.
pub(crate) type TenantClasses = Arc<Mutex<Vec<(String, u32)>>>;

/// A router that follows its workers until it is dropped.
///
/// Give [`serve`](Self::serve) a listener for clients and, if you want the admin API, the metrics and
/// the page, [`serve_admin`](Self::serve_admin) another. To end gently, call
/// [`begin_closing`](Self::begin_closing), let `serve`'s `stop` complete, wait for `serve` to return,
/// and [`save`](Self::save).
pub struct Router {
    pub(crate) services: Arc<Services>,
    pub(crate) membership: Arc<Membership>,
    pub(crate) frontend: Arc<Frontend>,
    pub(crate) observer: Arc<dyn Observer>,
    pub(crate) limits: Limits,
    pub(crate) tenant_classes: TenantClasses,
}

impl Router {
    /// Serves clients on `listener` until `stop` completes and their requests have ended.
    ///
    /// # Cancel safety
    /// Dropping the future closes the port, and the connections that are open end once they are idle.
    pub fn serve<S: Future<Output = ()>>(
        &self,
        listener: TcpListener,
        stop: S,
    ) -> impl Future<Output = ()> + use<S> {
        serve(listener, self.public_routes(), self.limits, self.observer.clone(), stop)
    }

    /// Like [`serve`](Self::serve), but on `cores`, which takes less CPU time than a work-stealing
    /// runtime does. Give their number in [`Limits::threads`] too.
    ///
    /// # Cancel safety
    /// Dropping the future closes the port. Open connections end with the last clone of `cores`.
    pub fn serve_on<S: Future<Output = ()>>(
        &self,
        cores: Cores,
        listener: TcpListener,
        stop: S,
    ) -> impl Future<Output = ()> + use<S> {
        cores.serve(listener, self.public_routes(), self.limits, self.observer.clone(), stop)
    }

    /// Serves the admin API, the metrics and the page on `listener` until the future is dropped.
    ///
    /// Whoever reaches this port can add workers, and so read prompts. Keep it on loopback unless
    /// [`Access::admin_token`] is set.
    pub fn serve_admin(&self, listener: TcpListener) -> impl Future<Output = ()> + use<> {
        let mut limits = self.limits;
        limits.max_connections = MAX_ADMIN_CONNECTIONS;
        serve(listener, self.admin_routes(), limits, self.observer.clone(), std::future::pending())
    }

    /// The routes of [`serve`](Self::serve), for a server of your own.
    pub fn public_routes(&self) -> axum::Router {
        self.frontend.public_routes()
    }

    /// The routes of [`serve_admin`](Self::serve_admin), for a server of your own.
    pub fn admin_routes(&self) -> axum::Router {
        self.frontend.admin_routes()
    }

    /// The routing of [`serve`](Self::serve) without the sending, for a proxy that carries the bytes
    /// itself. Its requests share the queue and the books with those of the public port.
    pub fn chooser(&self) -> Chooser {
        self.frontend.chooser()
    }

    /// Completes once a request can be served, which is when `/ready` begins to pass.
    pub async fn ready(&self) {
        while self.frontend.not_ready().is_some() {
            tokio::time::sleep(READY_POLL_INTERVAL).await;
        }
    }

    /// Each worker's state, load and problems, in order of name.
    pub fn workers(&self) -> Vec<Report> {
        self.services.fleet.workers().iter().map(|worker| worker.report()).collect()
    }

    /// Replaces the workers that the builder was given. Those of other sources stay.
    ///
    /// # Errors
    /// As [`WorkerSource::apply`]. Nothing has changed then.
    pub fn set_workers(
        &self,
        workers: impl IntoIterator<Item = WorkerSpec>,
    ) -> Result<(), UpdateError> {
        self.membership.apply(&SourceId::Settings, [Update::Reset(workers.into_iter().collect())])
    }

    /// The source of workers called `name`, such as a service registry. Each source lists its own
    /// workers, and the router serves those of all.
    pub fn source(&self, name: &str) -> WorkerSource {
        self.membership.source(name)
    }

    /// Sets the keys of both ports and the tenants, from the next request on.
    pub fn set_access(&self, access: Access) {
        let classes = Vec::from_iter(access.tenants.iter().map(Tenant::queue_class));
        // A pool that is made meanwhile either reads these, or is among the fleet's by then.
        self.tenant_classes.lock().clone_from(&classes);
        for (.., pool) in self.services.fleet.pools() {
            pool.set_tenants(&classes);
        }
        self.frontend.set_access(access);
    }

    /// Replaces the aliases with those of `api`, from the next request on. The rest of `api` is fixed
    /// at the start.
    pub fn set_aliases(&self, api: &ApiConfig) {
        self.frontend.set_aliases(api);
    }

    /// Records whether a source has yet to list its workers. Until it has, a router that scales from
    /// zero is not ready without any.
    pub fn set_awaits_listing(&self, awaits: bool) {
        self.frontend.set_awaits_listing(awaits);
    }

    /// Makes `/ready` fail from now on, so that load balancers turn away before the port closes.
    pub fn begin_closing(&self) {
        self.frontend.begin_closing();
    }

    /// Writes the snapshots that are out of date, if there is a state folder. A failure is logged.
    pub async fn save(&self) {
        self.services.replication.save().await;
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        // Routes that are still being served keep the membership alive, but not its workers.
        self.membership.close();
    }
}

impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Router").field("fleet", &self.services.fleet).finish_non_exhaustive()
    }
}
