//! One login for each context, made once and held in memory.

use std::{collections::HashMap, sync::Arc, thread, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::oneshot, time::Instant};

use super::FleetSource;
use crate::Login;

/// A login is not made again sooner than this, since its plugin may open a browser each time.
const SHORTEST_LIFE: Duration = Duration::from_secs(60);

type Outcome = Result<Arc<dyn Login>, String>;
type Attempt = Shared<BoxFuture<'static, Outcome>>;

pub(super) struct Logins {
    source: Arc<dyn FleetSource>,
    attempts: Mutex<HashMap<String, (Instant, Attempt)>>,
}

impl Logins {
    pub(super) fn new(source: Arc<dyn FleetSource>) -> Self {
        Self { source, attempts: Mutex::default() }
    }

    pub(super) fn source(&self) -> &dyn FleetSource {
        &*self.source
    }

    /// A caller that stops waiting leaves the attempt running for the next, so that plugins do not pile up.
    pub(super) fn get(&self, context: &str) -> Attempt {
        let start = || (Instant::now(), self.start(context.to_owned()));
        self.attempts.lock().entry(context.to_owned()).or_insert_with(start).1.clone()
    }

    /// Forgets a login that does not work, so that it is made again: its user may have signed in since.
    pub(super) fn invalidate(&self, context: &str) {
        let mut attempts = self.attempts.lock();
        let is_spent = |(since, attempt): &(Instant, Attempt)| {
            attempt.peek().is_some() && since.elapsed() >= SHORTEST_LIFE
        };
        if attempts.get(context).is_some_and(is_spent) {
            attempts.remove(context);
        }
    }

    /// The login gets a thread of its own. On the runtime's blocking pool, one that hangs would keep
    /// the program from ending.
    fn start(&self, context: String) -> Attempt {
        let source = self.source.clone();
        let runtime = Handle::current();
        let (done, outcome) = oneshot::channel();
        let started = thread::Builder::new().name("login".into()).spawn(move || {
            let _entered = runtime.enter();
            let _ = done.send(source.login(&context));
        });
        let started = started.map(drop).map_err(|error| format!("cannot start the login: {error}"));
        let attempt = async move {
            started?;
            outcome.await.unwrap_or_else(|_| Err("the login ended with no result".to_owned()))
        };
        attempt.boxed().shared()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::fleet::Entry;

    /// Fails with the number of the attempt. The context `stuck` never ends.
    #[derive(Default)]
    struct Counting(AtomicUsize);

    impl FleetSource for Counting {
        fn location(&self) -> String {
            String::new()
        }

        fn entries(&self) -> Result<Vec<Entry>, String> {
            Ok(Vec::new())
        }

        fn login(&self, context: &str) -> Outcome {
            if context == "stuck" {
                loop {
                    thread::park();
                }
            }
            Err(self.0.fetch_add(1, Ordering::SeqCst).to_string())
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_login_is_made_anew_only_when_it_is_doubted_old_and_finished() {
        let logins = Logins::new(Arc::new(Counting::default()));
        let stuck = logins.get("stuck");
        let attempt = async || logins.get("eu").await.err().unwrap();
        assert_eq!(attempt().await, "0");
        logins.invalidate("eu");
        assert_eq!(attempt().await, "0");

        tokio::time::advance(SHORTEST_LIFE).await;
        assert_eq!(attempt().await, "0");
        logins.invalidate("eu");
        logins.invalidate("stuck");
        assert_eq!(attempt().await, "1");
        assert!(logins.get("stuck").ptr_eq(&stuck));
    }
}
