//! Whether a failed request is tried again, and whom its failures count against.

use warmlane_core::Target;
use warmlane_fleet::{Cause, Fault, Monitor};

/// How many attempts that were never sent a request may make, beyond its retries.
const FREE_RETRIES: u32 = 8;

/// The further attempts that one request may make.
pub(crate) struct RetryBudget {
    paid: u32,
    free: u32,
}

impl RetryBudget {
    pub(crate) fn new(retries: u32) -> Self {
        Self { paid: retries, free: if retries == 0 { 0 } else { FREE_RETRIES } }
    }

    /// Takes one attempt after a failure of `cause`, if one is left. A request that an engine has
    /// seen may be what broke it, so only attempts that were never sent are free.
    pub(crate) fn spend(&mut self, cause: Cause) -> bool {
        let is_free = !cause.was_sent() && self.free > 0;
        let left = if is_free { &mut self.free } else { &mut self.paid };
        if *left == 0 {
            return false;
        }
        *left -= 1;
        true
    }
}

/// Tells the monitor of one request's failures.
///
/// Whatever goes wrong after a request was sent may be the request's doing, or the whole fleet's. That
/// shows if the next worker fails it too. Such failures are therefore held back, and count only if
/// another worker serves the request, or if it had just the one try although other workers were there.
pub(crate) struct FailureReports<'a> {
    monitor: &'a dyn Monitor,
    deferred: Vec<(Target, Fault)>,
}

impl<'a> FailureReports<'a> {
    pub(crate) fn new(monitor: &'a dyn Monitor) -> Self {
        Self { monitor, deferred: Vec::new() }
    }

    pub(crate) fn add(&mut self, target: &Target, fault: Fault) {
        if fault.cause().was_sent() && fault.cause() != Cause::ClientError {
            self.monitor.doubted(target);
            self.deferred.push((target.clone(), fault));
        } else {
            self.monitor.faulted(target, &fault);
        }
    }

    pub(crate) fn report_deferred(&mut self) {
        for (target, fault) in self.deferred.drain(..) {
            self.monitor.faulted(&target, &fault);
        }
    }

    pub(crate) fn forget_deferred(&mut self) {
        self.deferred.clear();
    }
}

impl Drop for FailureReports<'_> {
    fn drop(&mut self) {
        if self.deferred.len() == 1 {
            self.report_deferred();
        }
    }
}
